use serde_json::{Value, from_value, json};

use super::*;

const USER: &str = "arn:aws:iam::111111111111:user/people/dev";
const ROLE: &str = "arn:aws:sts::111111111111:assumed-role/Deployer/dev";
const SSO_SESSION: &str = "arn:aws:sts::111111111111:assumed-role/SignOn/dev@acme.example";
const FOREIGN_USER: &str = "arn:aws:iam::222222222222:user/dev";
const FOREIGN_ROLE: &str = "arn:aws:sts::222222222222:assumed-role/Deployer/dev";

fn build_identity(arn: &str, admins: &[&str]) -> Identity {
    let trust = TrustConfig {
        default_account: Account { partition: "aws".into(), id: "111111111111".into() },
        admins: admins.iter().map(|admin| admin.parse().unwrap()).collect(),
        session_roles: vec!["role/SignOn".parse().unwrap()],
    };
    trust.resolve_identity(arn.parse().unwrap())
}

fn build_subjects(kind: &str, name: &str) -> Value {
    json!([{"subjectType": kind, "name": name}])
}

fn build_policy(promoters: Value) -> PromotionPolicy {
    let metadata = json!({"namespace": "shop", "name": "prod"});
    from_value(
        json!({"metadata": metadata, "environment": "prod", "authorizedPromoters": promoters}),
    )
    .unwrap()
}

#[test]
fn subject_matches_partition_account_type_and_name() {
    for (caller, kind, name, expected) in [
        (USER, "User", "dev", true),
        (USER, "User", "DEV", true),
        (USER, "User", "de", false),
        (USER, "User", "people", false),
        (USER, "User", "arn:aws:iam::111111111111:user/dev", true),
        (USER, "User", "arn:aws-cn:iam::111111111111:user/dev", false),
        (USER, "Role", "dev", false),
        (USER, "Role", "arn:aws:iam::111111111111:user/dev", false),
        (USER, "Group", "dev", false),
        (ROLE, "Role", "Deployer", true),
        (ROLE, "ServiceAccount", "Deployer", true),
        (ROLE, "Role", "arn:aws:iam::111111111111:role/ci/Deployer", true),
        (ROLE, "User", "Deployer", false),
        (FOREIGN_USER, "User", "dev", false),
        (FOREIGN_USER, "User", FOREIGN_USER, true),
        (FOREIGN_ROLE, "Role", "Deployer", false),
        (FOREIGN_ROLE, "Role", "arn:aws:iam::222222222222:role/Deployer", true),
    ] {
        let is_granted =
            build_identity(caller, &[]).is_promoter(&build_policy(build_subjects(kind, name)), &[]);
        assert_eq!(is_granted, expected, "{caller} as {kind} {name}");
    }
}

#[test]
fn session_name_requires_trusted_role() {
    for (caller, kind, name, expected) in [
        (SSO_SESSION, "User", "dev@acme.example", true),
        (SSO_SESSION, "Role", "SignOn", true),
        (SSO_SESSION, "User", "ops@acme.example", false),
        (SSO_SESSION, "Role", "dev@acme.example", false),
        (SSO_SESSION, "User", "arn:aws:iam::111111111111:user/dev@acme.example", false),
        (ROLE, "User", "dev", false),
        ("arn:aws:sts::222222222222:assumed-role/SignOn/dev", "User", "dev", false),
    ] {
        let is_granted =
            build_identity(caller, &[]).is_promoter(&build_policy(build_subjects(kind, name)), &[]);
        assert_eq!(is_granted, expected, "{caller} as {kind} {name}");
    }
}

#[test]
fn namespaced_group_shadows_shared_group() {
    let group = |namespace: Option<&str>, member: &str| -> Group {
        let metadata = json!({"namespace": namespace, "name": "release"});
        from_value(
            json!({"metadata": metadata, "spec": {"members": build_subjects("User", member)}}),
        )
        .unwrap()
    };
    for (groups, expected) in [
        (vec![], false),
        (vec![group(None, "dev")], true),
        (vec![group(Some("shop"), "dev")], true),
        (vec![group(Some("bank"), "dev")], false),
        (vec![group(None, "dev"), group(Some("shop"), "ops")], false),
        (vec![group(None, "ops"), group(Some("shop"), "dev")], true),
    ] {
        let policy = build_policy(build_subjects("Group", "release"));
        assert_eq!(build_identity(USER, &[]).is_promoter(&policy, &groups), expected, "{groups:?}");
    }
}

#[test]
fn empty_policy_grants_nothing() {
    assert!(!build_identity(USER, &[]).is_promoter(&build_policy(json!([])), &[]));
    assert_eq!(
        list_group_names(&build_policy(build_subjects("Group", "system:masters"))).count(),
        0
    );
}

#[test]
fn admins_match_like_subjects() {
    for (caller, admin, expected) in [
        (USER, "user/dev", true),
        (USER, "role/dev", false),
        (ROLE, "arn:aws:iam::111111111111:role/Deployer", true),
        (ROLE, "user/dev", false),
        (FOREIGN_ROLE, "role/Deployer", false),
        (SSO_SESSION, "user/dev@acme.example", true),
    ] {
        assert_eq!(build_identity(caller, &[admin]).is_admin, expected, "{caller} as {admin}");
    }
}

#[test]
fn only_users_and_roles_are_principals() {
    for arn in [
        "arn:aws:iam::111111111111:root",
        "arn:aws:sts::111111111111:federated-user/dev",
        "arn:aws:iam::111111111111:role/Deployer",
        "arn:aws:sts::111111111111:assumed-role/Deployer",
        "arn:aws:iam::1111:user/dev",
        "user/dev",
    ] {
        assert!(arn.parse::<Principal>().is_err(), "{arn}");
    }
    for text in ["dev", "role/", "role/*", "group/dev", ROLE, "arn:aws:iam::111111111111:root"] {
        assert!(text.parse::<Grantee>().is_err(), "{text}");
    }
    assert_eq!(ROLE.parse::<Principal>().unwrap().to_string(), ROLE);
}
