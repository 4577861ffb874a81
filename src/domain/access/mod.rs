//! Whether an AWS principal is an admin, and whether a PromotionPolicy names it.

#[cfg(test)]
mod tests;

use crate::model::{
    Account, Grantee, Group, Name, Principal, PrincipalType, PromotionPolicy, Subject, SubjectType,
};

/// The stack parameters that control authorization of callers.
#[derive(Debug, Clone, PartialEq)]
pub struct TrustConfig {
    /// The account of a grantee that specifies none.
    pub default_account: Account,
    pub admins: Vec<Grantee>,
    /// Roles whose session names are set by single sign-on, and therefore identify a person.
    pub session_roles: Vec<Grantee>,
}

/// A verified principal, resolved against one stack's [`TrustConfig`].
#[derive(Debug, Clone, PartialEq)]
pub struct Identity {
    pub principal: Principal,
    pub is_admin: bool,
    default_account: Account,
    is_session_trusted: bool,
}

impl TrustConfig {
    pub fn resolve_identity(&self, principal: Principal) -> Identity {
        let default_account = self.default_account.clone();
        let mut identity =
            Identity { principal, is_admin: false, default_account, is_session_trusted: false };
        identity.is_session_trusted =
            self.session_roles.iter().any(|role| identity.matches_grantee(role));
        identity.is_admin = self.admins.iter().any(|admin| identity.matches_grantee(admin));
        identity
    }
}

impl Identity {
    /// Returns the ID by which approvals are counted. A caller that assumes a role can choose any
    /// session name, so all sessions of a role share one ID unless it is in `session_roles`.
    pub fn get_approver_id(&self) -> String {
        let Principal { account, kind, name, session } = &self.principal;
        let Account { partition, id } = account;
        match (kind, session.as_ref().filter(|_| self.is_session_trusted)) {
            // One person can sign on through several roles.
            (_, Some(session_name)) => session_name.to_lowercase(),
            (PrincipalType::Role, None) => format!("arn:{partition}:iam::{id}:role/{name}"),
            (PrincipalType::User, None) => self.principal.to_string(),
        }
    }

    fn matches_grantee(&self, grantee: &Grantee) -> bool {
        let Principal { account, kind, name, session } = &self.principal;
        // IAM names are case-insensitively unique within an account.
        let matches_name = grantee.account.as_ref().unwrap_or(&self.default_account) == account
            && grantee.kind == *kind
            && grantee.name.eq_ignore_ascii_case(name);
        let matches_session = self.is_session_trusted
            && (grantee.kind, &grantee.account) == (PrincipalType::User, &None)
            && session.as_ref() == Some(&grantee.name);
        matches_name || matches_session
    }

    /// `groups` contains the existing Groups from [`list_group_names`], shared or in the policy's
    /// namespace.
    pub fn is_promoter(&self, policy: &PromotionPolicy, groups: &[Group]) -> bool {
        let is_subject = |subject: &Subject| {
            subject.to_grantee().is_some_and(|grantee| self.matches_grantee(&grantee))
        };
        let is_member = |name: Name| {
            let find_group = |namespace: Option<&Name>| {
                groups.iter().find(|Group { metadata, .. }| {
                    metadata.name == name && metadata.namespace.as_ref() == namespace
                })
            };
            let group = find_group(Some(&policy.metadata.namespace)).or_else(|| find_group(None));
            group.is_some_and(|group| group.spec.members.iter().any(is_subject))
        };
        policy.authorized_promoters.iter().any(is_subject)
            || list_group_names(policy).any(is_member)
    }
}

/// Skips names that are invalid for a Group, such as `system:masters`.
pub fn list_group_names(policy: &PromotionPolicy) -> impl Iterator<Item = Name> {
    let subjects = policy.authorized_promoters.iter();
    subjects.filter(|s| s.subject_type == SubjectType::Group).filter_map(|s| s.name.parse().ok())
}
