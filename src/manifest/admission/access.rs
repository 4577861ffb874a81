//! Validates one Connection, Receiver, Group or PromotionPolicy.

use super::{ResourceReport, enumerate_with_paths};
use crate::model::{
    Connection, Group, InvalidValue, PromotionPolicy, Provider, SecretRef, Service, Subject,
    SubjectType, is_token,
};

pub(super) fn check_connection(connection: &Connection, report: &mut ResourceReport) {
    let spec = &connection.spec;
    if spec.provider.is_some() && spec.service != Service::Git {
        report.add_problem("spec.provider", "applies only to type: git; remove it");
    }
    let host = spec.url.canonical().split('/').next().unwrap_or_default();
    if spec.pace_writes.is_some()
        && spec.provider.or(Provider::from_host(host)) != Some(Provider::GitHub)
    {
        report.add_problem("spec.paceWrites", "applies only to GitHub; remove it");
    }
    let scheme = spec.url.http_url().map(url::Url::scheme);
    if spec.service == Service::ArgoCd && scheme.is_none() {
        report.add_problem("spec.url", "needs its scheme, as in https://argocd.example.com");
    }
    if spec.cert_secret.is_some() && scheme == Some("http") {
        report.add_problem("spec.certSecret", "has no effect on an http:// URL; use https://");
    }
    match &spec.namespaces {
        Some(_) if connection.metadata.namespace.is_some() => report.add_problem(
            "spec.namespaces",
            "applies only to a shared Connection; remove it or metadata.namespace",
        ),
        Some(namespaces) if namespaces.is_empty() => {
            report.add_problem(
                "spec.namespaces",
                "is empty; list at least one namespace, or remove it to allow all",
            );
        }
        _ => {}
    }
    let secrets = [("spec.authSecret", &spec.auth_secret), ("spec.certSecret", &spec.cert_secret)];
    for (field, secret) in secrets {
        secret.iter().for_each(|secret| check_secret(secret, field, report));
    }
}

/// References are stored and printed, so one that looks like a secret value is rejected.
pub(super) fn check_secret(secret: &SecretRef, field: &str, report: &mut ResourceReport) {
    let has_only_chars = |name: &str, punctuation: &str| {
        name.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
    };
    let (name, expected, is_well_formed) = match secret {
        SecretRef::SecretsManager(name) => {
            (name.as_str(), "a secret's name or ARN", has_only_chars(name, "/_+=.@-:"))
        }
        SecretRef::Ssm(name) => {
            (name.as_str(), "a parameter's name or ARN", has_only_chars(name, "/_.-:"))
        }
        SecretRef::Env(name) => (
            name.as_str(),
            "the name of an environment variable",
            has_only_chars(name, "_") && !name.starts_with(|c: char| c.is_ascii_digit()),
        ),
        SecretRef::File(path) => {
            let name = path.to_str().unwrap_or_default();
            (name, "a file's path", !name.contains(char::is_control))
        }
    };
    if name.is_empty() || !is_well_formed || is_token(name) {
        report.add_problem(field, format!("must give {expected}, never the secret's value"));
    }
}

pub(super) fn check_policy(policy: &PromotionPolicy, report: &mut ResourceReport) {
    for (field, subject) in
        enumerate_with_paths("authorizedPromoters", &policy.authorized_promoters)
    {
        check_subject(&field, subject, report);
    }
}

pub(super) fn check_group(group: &Group, report: &mut ResourceReport) {
    for (field, member) in enumerate_with_paths("spec.members", &group.spec.members) {
        if member.subject_type == SubjectType::Group {
            let message = "Groups do not nest; list its users and roles here";
            report.add_problem(format!("{field}.subjectType"), message);
        } else {
            check_subject(&field, member, report);
        }
    }
}

fn check_subject(field: &str, subject: &Subject, report: &mut ResourceReport) {
    let name = &subject.name;
    let iam_type = match subject.subject_type {
        SubjectType::User => "user",
        SubjectType::Role | SubjectType::ServiceAccount => "role",
        // Accepts Kubernetes groups such as `system:masters`. A note warns that they grant nothing.
        SubjectType::Group => {
            let is_forbidden = |c: char| c.is_whitespace() || c.is_control();
            if name.is_empty()
                || name.len() > 253
                || name.contains(is_forbidden)
                || name.starts_with("arn:")
            {
                let invalid = InvalidValue::new(name, "a Group's name", "name a Group resource");
                report.add_problem(format!("{field}.name"), invalid);
            }
            return;
        }
    };
    if subject.to_grantee().is_none() {
        let remedy =
            format!("give its name, or an ARN like arn:aws:iam::123456789012:{iam_type}/NAME");
        report.add_problem(
            format!("{field}.name"),
            InvalidValue::new(name, &format!("an IAM {iam_type}"), remedy),
        );
    }
}
