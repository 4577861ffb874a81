//! `doctor`: checks the prerequisites of a release, using the promotion code. Read-only. A check
//! that could not run is reported as `Noted`, never as `Passed`.

mod environment;
mod sample_state;
mod shared;

use futures::future::try_join_all;
use tokio::time::{Instant, timeout_at};

use super::{
    context::CommandContext,
    error::{CommandError, reject_command},
    paging::Paging,
};
use crate::{
    engine::client_factory::ClientFactory,
    model::{
        EnvName, ErrorCode, Finding, FindingStatus::*, Kind, Name, OperationError, Page, Resource,
    },
    store::keys,
};

/// A page's environments are checked concurrently, and each check calls several services.
const ENVIRONMENTS_PER_PAGE: usize = 10;

struct Doctor<'a> {
    context: &'a CommandContext<'a>,
    clients: ClientFactory<'a>,
    /// Reserves time to report the other checks if one service hangs.
    deadline: Instant,
}

pub async fn run(
    context: &CommandContext<'_>,
    namespace: &Option<Name>,
    environment: &Option<EnvName>,
    paging: Paging<'_>,
) -> Result<Page<Finding>, CommandError> {
    context.require_identity()?;
    let deadline = Instant::now() + context.time_left.unsigned_abs() * 3 / 4;
    let doctor = Doctor { context, clients: context.engine.load_clients().await?, deadline };
    if let Some(name) = environment {
        if namespace.as_ref().is_some_and(|namespace| *namespace != name.namespace) {
            return Err(reject_command(
                ErrorCode::InvalidRequest,
                format!("environment {name} is not in the requested `namespace`"),
            ));
        }
        let record = context.load_record_as_promoter(name).await?;
        return Ok(Page { items: doctor.check_environment(&record).await?, next: None });
    }

    let paging = Paging { limit: paging.limit.min(ENVIRONMENTS_PER_PAGE), ..paging };
    let Page { items, next } = paging
        .read_page(context, &keys::resource_range(Kind::Environment, namespace.as_ref()))
        .await?;
    let names: Vec<_> =
        items.iter().filter_map(Resource::as_environment).map(|e| e.get_name()).collect();
    let per_environment: Vec<_> =
        names.iter().map(|name| doctor.check_environment_if_allowed(name)).collect();
    let shared = async {
        match paging.cursor.is_none() && context.require_admin().is_ok() {
            true => doctor.check_shared_resources(namespace.as_ref()).await,
            false => Ok(Vec::new()),
        }
    };
    let (shared, per_environment) = tokio::try_join!(shared, try_join_all(per_environment))?;
    Ok(Page { items: [shared, per_environment.concat()].concat(), next })
}

impl Doctor<'_> {
    async fn check_environment_if_allowed(
        &self,
        name: &EnvName,
    ) -> Result<Vec<Finding>, CommandError> {
        match self.context.load_record_as_promoter(name).await {
            Ok(record) => self.check_environment(&record).await,
            Err(CommandError::Rejected(error))
                if matches!(error.code, ErrorCode::Forbidden | ErrorCode::NotFound) =>
            {
                Ok(vec![Finding::new(name, "access", Noted, format!("not checked: {error}"))])
            }
            Err(error) => Err(error),
        }
    }

    async fn run_with_deadline<T>(
        &self,
        future: impl Future<Output = Result<T, OperationError>>,
    ) -> Result<T, OperationError> {
        let timeout_error = |_| Err(OperationError::transient("the request timed out"));
        timeout_at(self.deadline, Box::pin(future)).await.unwrap_or_else(timeout_error)
    }
}

/// Builds a `Stopped` finding with `error` as its detail.
fn build_failure_finding(
    subject: impl ToString,
    check: &str,
    error: OperationError,
    remedy: &str,
) -> Finding {
    Finding::new(subject, check, Stopped, error).with_remedy(remedy)
}
