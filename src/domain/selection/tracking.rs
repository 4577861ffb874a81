//! Updates a subscription's observation from a discovery result.
//!
//! A discovery that fails or matches nothing never changes the selected artifact, and a rewind is
//! accepted only after a second discovery confirms it.

use jiff::{SignedDuration, Timestamp};

use crate::model::{
    Artifact, CommitId, DiscoveryFailure, Observation, OperationError, PendingRewind, Rank,
    RetryPolicy, compute_fingerprint,
};

pub const REWIND_CONFIRMATION_DELAY: SignedDuration = SignedDuration::from_secs(10);
/// Far more selections than a lagging replica could be behind.
const MAX_PREVIOUS_ARTIFACTS: usize = 16;

/// The result of one discovery for one subscription. Each message names the source.
#[derive(Debug, Clone, PartialEq)]
pub enum DiscoveryResult {
    Selected(Box<SelectedArtifact>),
    /// Every matching artifact is blocked or ranks below `min_rank`.
    Withheld(String),
    NoMatch(String),
    /// More tags need inspection than one discovery allows.
    Incomplete(String),
}

/// The fields shared with [`Observation`] are stored there once the artifact is accepted.
#[derive(Debug, Clone, PartialEq)]
pub struct SelectedArtifact {
    pub artifact: Artifact,
    pub min_rank: Option<Rank>,
    pub head: Option<CommitId>,
    pub listing: Option<String>,
    /// A branch that does not descend from its last head, or a tag moved to an older build.
    pub is_rewind: bool,
    /// The previous artifact is blocked, which explains a move to an earlier one.
    pub replaces_blocked: bool,
}

impl SelectedArtifact {
    pub fn new(artifact: Artifact, min_rank: Option<Rank>) -> Self {
        Self {
            artifact,
            min_rank,
            head: None,
            listing: None,
            is_rewind: false,
            replaces_blocked: false,
        }
    }
}

impl From<SelectedArtifact> for DiscoveryResult {
    fn from(selected: SelectedArtifact) -> Self {
        Self::Selected(Box::new(selected))
    }
}

/// The timestamps and Connection of one discovery.
pub struct DiscoveryContext<'a> {
    pub now: Timestamp,
    pub requested_at: Timestamp,
    /// A fingerprint of the Connection that the discovery used.
    pub connection: &'a str,
}

/// Returns the observation that a discovery starts from. After `refresh --reset`, only the last
/// selected artifact is kept.
pub fn get_baseline(previous: &Observation) -> Observation {
    let mut baseline = previous.clone();
    if previous.reset_requested {
        (baseline.min_rank, baseline.head, baseline.listing_fingerprint, baseline.pending_rewind) =
            Default::default();
        baseline.previous_fingerprints.clear();
    }
    baseline
}

pub fn update_observation(
    previous: &Observation,
    result: &Result<DiscoveryResult, OperationError>,
    context: &DiscoveryContext,
) -> Observation {
    let discovered = match result {
        Ok(discovered) => discovered,
        Err(error) => return record_failure(previous, error, context),
    };
    let mut next = get_baseline(previous);
    let pending_rewind = next.pending_rewind.take();
    (next.error, next.skip_reason, next.failure, next.listing_fingerprint) = Default::default();
    next.refresh_requested = false;
    next.reset_requested = false;
    match discovered {
        DiscoveryResult::NoMatch(reason) => next.error = Some(reason.clone()),
        DiscoveryResult::Withheld(reason) => next.skip_reason = Some(reason.clone()),
        DiscoveryResult::Incomplete(reason) => {
            next.skip_reason = Some(reason.clone());
            next.failure = Some(DiscoveryFailure::Retrying);
            next.refresh_requested = previous.refresh_requested;
        }
        DiscoveryResult::Selected(selected) => {
            let discovered = fingerprint_artifact(&selected.artifact);
            let is_return =
                !selected.replaces_blocked && next.previous_fingerprints.contains(&discovered);
            let is_rewind = selected.is_rewind || is_return;
            let confirm_at = (pending_rewind
                .filter(|pending_rewind| pending_rewind.result_fingerprint == discovered))
            .map_or(context.now + REWIND_CONFIRMATION_DELAY, |pending_rewind| {
                pending_rewind.confirm_at
            });
            if is_rewind && context.now < confirm_at {
                next.skip_reason = Some(format!(
                    "{} moved back to {}; a second look must confirm it",
                    selected.artifact.get_short_name(),
                    format_exact_version(&selected.artifact)
                ));
                next.pending_rewind =
                    Some(PendingRewind { result_fingerprint: discovered, confirm_at });
            } else {
                accept_artifact(&mut next, selected, context);
            }
        }
    }
    next
}

fn record_failure(
    previous: &Observation,
    error: &OperationError,
    context: &DiscoveryContext,
) -> Observation {
    let failure = match error.retry {
        RetryPolicy::Never => DiscoveryFailure::Terminal,
        RetryPolicy::WithBackoff => DiscoveryFailure::Retrying,
        RetryPolicy::After(delay) => DiscoveryFailure::RateLimited {
            until: context.now + delay,
            connection: context.connection.to_owned(),
        },
    };
    Observation {
        error: Some(error.message.clone()),
        failure: Some(failure),
        refresh_requested: false,
        ..previous.clone()
    }
}

fn accept_artifact(
    next: &mut Observation,
    selected: &SelectedArtifact,
    context: &DiscoveryContext,
) {
    let artifact_fingerprint = fingerprint_artifact(&selected.artifact);
    let previous_fingerprint =
        next.artifact.replace(selected.artifact.clone()).as_ref().map(fingerprint_artifact);
    if previous_fingerprint.as_ref() != Some(&artifact_fingerprint) {
        next.triggered_at = Some(context.requested_at);
        next.previous_fingerprints.retain(|existing| *existing != artifact_fingerprint);
        // A blocked artifact is omitted, so that selecting it after `unblock` is not a rewind.
        next.previous_fingerprints
            .splice(..0, previous_fingerprint.filter(|_| !selected.replaces_blocked));
        next.previous_fingerprints.truncate(MAX_PREVIOUS_ARTIFACTS);
    }
    next.min_rank = selected.min_rank.clone();
    next.head = selected.head.clone();
    next.listing_fingerprint.clone_from(&selected.listing);
}

fn fingerprint_artifact(artifact: &Artifact) -> String {
    compute_fingerprint(&artifact.format_identity())
}

fn format_exact_version(artifact: &Artifact) -> String {
    match artifact {
        Artifact::Image(image) => format!("{}@{:.19}", image.tag, image.digest),
        _ => artifact.get_version().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Image;

    fn build_image(build: u8) -> Artifact {
        let digest = format!("sha256:{build:064}").parse().unwrap();
        Artifact::Image(Image { repo_url: "shop".parse().unwrap(), tag: "main".into(), digest })
    }

    fn build_result(build: u8) -> Result<DiscoveryResult, OperationError> {
        let min_rank = Rank { tag: "main".into(), built_at: None, first_seen: None };
        Ok(SelectedArtifact::new(build_image(build), Some(min_rank)).into())
    }

    fn apply_result(
        previous: &Observation,
        second: i64,
        result: &Result<DiscoveryResult, OperationError>,
    ) -> Observation {
        let now = Timestamp::from_second(second).unwrap();
        update_observation(
            previous,
            result,
            &DiscoveryContext { now, requested_at: now, connection: "" },
        )
    }

    #[test]
    fn rewind_is_accepted_after_confirmation_delay() {
        // Each step: its time, the discovered build, and the expected selected build.
        for steps in [
            vec![(0, 1, 1), (1, 2, 2), (2, 3, 3)],
            vec![(0, 1, 1), (1, 2, 2), (2, 1, 2), (11, 1, 2), (12, 1, 1), (13, 1, 1)],
            vec![(0, 1, 1), (1, 2, 2), (2, 1, 2), (5, 2, 2), (20, 1, 2), (30, 1, 1)],
            vec![(0, 1, 1), (1, 2, 2), (2, 3, 3), (3, 1, 3), (20, 2, 3), (21, 4, 4)],
        ] {
            let mut observation = Observation::default();
            for &(second, discovered_build, expected_build) in &steps {
                observation = apply_result(&observation, second, &build_result(discovered_build));
                assert_eq!(
                    observation.artifact,
                    Some(build_image(expected_build)),
                    "at {second} of {steps:?}"
                );
                assert_eq!(observation.skip_reason.is_some(), discovered_build != expected_build);
            }
        }
    }

    #[test]
    fn repeated_result_changes_nothing() {
        let observation = apply_result(&Observation::default(), 0, &build_result(1));
        assert_eq!(apply_result(&observation, 300, &build_result(1)), observation);
    }

    #[test]
    fn other_outcomes_preserve_artifact_and_min_rank() {
        let observation = apply_result(&Observation::default(), 0, &build_result(1));
        for outcome in [
            Err(OperationError::transient("why")),
            Err(OperationError::terminal("why")),
            Err(OperationError::rate_limited("why", REWIND_CONFIRMATION_DELAY)),
            Ok(DiscoveryResult::NoMatch("why".into())),
            Ok(DiscoveryResult::Withheld("why".into())),
            Ok(DiscoveryResult::Incomplete("why".into())),
        ] {
            let next = apply_result(&observation, 1, &outcome);
            assert_eq!(
                (&next.artifact, &next.min_rank),
                (&observation.artifact, &observation.min_rank)
            );
            assert_eq!(next.error.as_ref().or(next.skip_reason.as_ref()).unwrap(), "why");
            assert_eq!(apply_result(&next, 2, &build_result(1)), observation);
        }
    }

    #[test]
    fn reset_survives_error_and_skips_confirmation() {
        let mut observation = apply_result(
            &apply_result(&Observation::default(), 0, &build_result(1)),
            1,
            &build_result(2),
        );
        observation.refresh_requested = true;
        observation.reset_requested = true;

        let failed = apply_result(&observation, 2, &Err(OperationError::transient("down")));
        assert!(failed.reset_requested && !failed.refresh_requested);

        let reset = apply_result(&failed, 3, &build_result(1));
        assert_eq!((reset.artifact, reset.reset_requested), (Some(build_image(1)), false));
    }

    #[test]
    fn previous_artifacts_are_bounded() {
        let observation = (0..50).fold(Observation::default(), |observation, n| {
            apply_result(&observation, 0, &build_result(n))
        });
        assert_eq!(observation.previous_fingerprints.len(), MAX_PREVIOUS_ARTIFACTS);
    }
}
