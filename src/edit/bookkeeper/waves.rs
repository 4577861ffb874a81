//! `syncWaves: byPhase`: annotations that make Argo CD apply the phases in order.

use crate::{
    edit::yaml::{Document, Edit},
    model::{ApplyPhase, OperationError, parse_api_group},
};

const WAVE_ANNOTATION: &str = "argocd.argoproj.io/sync-wave";
/// Argo CD uses this as the wave if `WAVE_ANNOTATION` is absent.
const HELM_WEIGHT_ANNOTATION: &str = "helm.sh/hook-weight";

/// Skips an object that belongs to the default wave or already specifies a wave.
pub(super) fn annotate_wave(object: &mut Document) -> Result<(), OperationError> {
    let root = object.require_single_map()?;
    let group = parse_api_group(root.get_field_text("apiVersion")?.unwrap_or_default());
    let kind = root.get_field_text("kind")?.unwrap_or_default();
    let wave = ApplyPhase::from_group_kind(group, kind).to_sync_wave();
    // A PVC may wait for its first consumer, which would block an earlier wave indefinitely.
    let uses_default_wave = wave == 0 || kind == "PersistentVolumeClaim";
    let Some(metadata) = root.get("metadata")?.filter(|_| !uses_default_wave) else {
        return Ok(());
    };
    let insert_annotations =
        Edit::InsertMap(metadata.path(), "annotations", vec![(WAVE_ANNOTATION, wave.to_string())]);
    let edits = match metadata.get("annotations")? {
        None => vec![insert_annotations],
        Some(annotations) if annotations.is_null() => {
            vec![Edit::Remove(annotations.path()), insert_annotations]
        }
        Some(annotations)
            if annotations
                .get(WAVE_ANNOTATION)?
                .or(annotations.get(HELM_WEIGHT_ANNOTATION)?)
                .is_some() =>
        {
            Vec::new()
        }
        Some(annotations) => {
            vec![Edit::Insert(annotations.path(), WAVE_ANNOTATION, wave.to_string())]
        }
    };
    object.apply_edits(&edits)
}
