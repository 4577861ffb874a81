//! AWS principals for tests that need a non-admin caller.

use towpath::{domain::access::TrustConfig, engine::Caller, model::Account};

use crate::harness::{TestContext, samples::format_policy};

/// Builds a caller that is not an admin and has no trusted session name.
pub fn build_caller(arn: &str) -> Caller {
    let home = Account { partition: "aws".into(), id: "123456789012".into() };
    let trust =
        TrustConfig { default_account: home, admins: Vec::new(), session_roles: Vec::new() };
    Caller::Aws(trust.resolve_identity(arn.parse().unwrap()))
}

impl TestContext {
    /// Authorizes the IAM user `name` in shop/stage's automatic policy, and returns its caller.
    pub async fn add_promoter(&self, name: &str) -> Caller {
        let promoters_field =
            format!("authorizedPromoters: [{{subjectType: User, name: {name}}}]\n");
        self.apply_manifests(&(format_policy("shop/stage", true) + &promoters_field)).await;
        build_caller(&format!("arn:aws:iam::123456789012:user/{name}"))
    }
}
