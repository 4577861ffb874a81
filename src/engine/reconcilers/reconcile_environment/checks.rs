//! Preconditions that are checked before a promotion writes anything.

use futures::{StreamExt, future::try_join_all, stream};

use super::{PartApplications, applications::MAX_CONCURRENT_PARTS};
use crate::{
    domain::checks,
    engine::client_factory::ClientFactory,
    model::{EnvironmentRecord, Image, Mechanisms, OperationError, PartName, Promotion},
};

/// Returns the instances that a rollback defers to the end, so that one unreachable Argo CD server
/// does not keep all other instances on the bad release.
pub async fn run(
    clients: &ClientFactory<'_>,
    record: &EnvironmentRecord,
    promotion: &Promotion,
    applications: &[PartApplications<'_>],
) -> Result<Vec<PartName>, OperationError> {
    let parts: Vec<_> =
        applications.iter().map(|part| check_part(record, promotion, part)).collect();
    let parts = stream::iter(parts).buffered(MAX_CONCURRENT_PARTS).collect::<Vec<_>>();
    let all_mechanisms = record.spec.promotion_mechanisms.merge_all_parts();
    let images = promotion.state.images.iter().filter(|_| !promotion.status.forced);
    let images =
        try_join_all(images.map(|image| check_image(clients, record, &all_mechanisms, image)));
    let (parts, images) = tokio::join!(parts, images);

    let can_defer = promotion.status.rollback && parts.iter().any(Result::is_ok);
    let mut deferred = Vec::new();
    for (PartApplications { part, .. }, result) in applications.iter().zip(parts) {
        match (&part.name, result) {
            (PartName::Instance(_), Err(_)) if can_defer => deferred.push(part.name.clone()),
            (_, result) => result?,
        }
    }
    images.map(|_| deferred)
}

async fn check_part(
    record: &EnvironmentRecord,
    promotion: &Promotion,
    applications: &PartApplications<'_>,
) -> Result<(), OperationError> {
    let mechanisms = &applications.part.mechanisms;
    for (update, app) in applications.updates().iter().zip(applications.get_all().await) {
        checks::plan_source_changes(
            &record.name,
            mechanisms,
            &promotion.state,
            update,
            &app.clone()?,
        )?;
    }
    Ok(())
}

async fn check_image(
    clients: &ClientFactory<'_>,
    record: &EnvironmentRecord,
    mechanisms: &Mechanisms,
    image: &Image,
) -> Result<(), OperationError> {
    let Image { repo_url: repo, tag, digest } = image;
    let by_tag = checks::is_written_by_tag(mechanisms, repo);
    let reference = if by_tag { tag.as_str() } else { digest.as_str() };
    let registry =
        clients.get_registry(clients.find_image_connection(&record.name.namespace, repo)).await?;
    match registry.resolve_digest(repo, reference).await? {
        Some(actual_digest) if actual_digest == *digest => Ok(()),
        Some(actual_digest) => Err(OperationError::terminal(format!(
            "only the tag of {repo}:{tag} is written, and it now points at {actual_digest}, not at the \
             state's {digest}; write digests too, or promote with --force"
        ))),
        None => Err(OperationError::terminal(format!(
            "{repo}:{tag} ({digest}) is no longer in the registry; push it again, or promote with --force"
        ))),
    }
}
