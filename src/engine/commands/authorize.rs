//! Authorization checks for the caller. Access is denied by default.

use super::{
    caller::Caller,
    context::CommandContext,
    error::{CommandError, reject_command},
};
use crate::{
    domain::access::{Identity, list_group_names},
    model::{EnvironmentRecord, ErrorCode, Group, Kind, PromotionPolicy, Resource, ResourceId},
    store::keys,
};

impl CommandContext<'_> {
    /// Rejects an invalid identity even for commands that require none.
    pub(super) fn reject_invalid_identity(&self) -> Result<(), CommandError> {
        match self.caller {
            Caller::Rejected(reason) => Err(reject_command(ErrorCode::Unauthenticated, reason)),
            _ => Ok(()),
        }
    }

    pub(super) fn require_identity(&self) -> Result<(), CommandError> {
        self.get_non_admin_identity().map(drop)
    }

    pub(super) fn require_admin(&self) -> Result<(), CommandError> {
        if self.get_non_admin_identity()?.is_none() {
            return Ok(());
        }
        let message =
            format!("{} is not an admin; the stack's Admins parameter lists them", self.caller);
        Err(reject_command(ErrorCode::Forbidden, message))
    }

    /// Requires an admin, or a promoter named in the environment's PromotionPolicy.
    pub(super) async fn require_promoter(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<(), CommandError> {
        let Some(identity) = self.get_non_admin_identity()? else { return Ok(()) };
        let reason = match self.load_policy(record).await? {
            Some(policy) if identity.is_promoter(&policy, &self.load_groups(&policy).await?) => {
                return Ok(());
            }
            Some(policy) => {
                format!(
                    "{} does not name it",
                    policy.metadata.to_resource_id(Kind::PromotionPolicy)
                )
            }
            None => "the environment has no PromotionPolicy, so an admin is required".to_owned(),
        };
        let message = format!("{} is not a promoter of {}: {reason}", self.caller, record.name);
        Err(reject_command(ErrorCode::Forbidden, message))
    }

    /// Returns `None` for an admin.
    fn get_non_admin_identity(&self) -> Result<Option<&Identity>, CommandError> {
        match self.caller {
            Caller::TokenHolder => Ok(None),
            Caller::Aws(identity) => Ok((!identity.is_admin).then_some(identity)),
            Caller::Anonymous | Caller::Rejected(_) => {
                Err(reject_command(ErrorCode::Unauthenticated, "this command needs an identity"))
            }
        }
    }

    async fn load_policy(
        &self,
        record: &EnvironmentRecord,
    ) -> Result<Option<PromotionPolicy>, CommandError> {
        let Some(effective_policy) = &record.policy else { return Ok(None) };
        let namespace = Some(record.name.namespace.clone());
        let name = effective_policy.name.clone();
        let key = keys::resource_key(&ResourceId { kind: Kind::PromotionPolicy, namespace, name });
        Ok(match self.engine.store.get(&key).await?.map(|stored| stored.value) {
            Some(Resource::PromotionPolicy(policy)) if policy.get_environment() == record.name => {
                Some(policy)
            }
            _ => None,
        })
    }

    async fn load_groups(&self, policy: &PromotionPolicy) -> Result<Vec<Group>, CommandError> {
        let group_keys = list_group_names(policy).flat_map(|name| {
            [Some(policy.metadata.namespace.clone()), None].map(|namespace| {
                keys::resource_key(&ResourceId { kind: Kind::Group, namespace, name: name.clone() })
            })
        });
        let stored_groups = self.engine.store.get_many(group_keys.collect::<Vec<_>>()).await?;
        let groups = stored_groups.into_iter().flatten().filter_map(|stored| match stored.value {
            Resource::Group(group) => Some(group),
            _ => None,
        });
        Ok(groups.collect())
    }
}
