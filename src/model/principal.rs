//! AWS principals: caller identities from STS, and grantees in admin lists and policies.

use std::{fmt, str::FromStr};

use super::{InvalidValue, Subject, SubjectType};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub partition: String,
    pub id: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PrincipalType {
    User,
    Role,
}

/// An IAM user or an IAM role session. IAM paths are dropped: names are unique without them, and
/// STS does not return a role's path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Principal {
    pub account: Account,
    pub kind: PrincipalType,
    pub name: String,
    /// Chosen by the caller that assumes the role, unless a service such as single sign-on sets it.
    pub session: Option<String>,
}

/// An IAM user or role, written as its ARN or as `user/NAME` or `role/NAME`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grantee {
    /// `None` for the stack's own account.
    pub account: Option<Account>,
    pub kind: PrincipalType,
    pub name: String,
}

/// Splits an ARN of the global (regionless) `service` into its account and resource.
fn split_arn<'a>(text: &'a str, service: &str) -> Option<(Account, &'a str)> {
    let ["arn", partition, arn_service, "", id, resource] =
        text.splitn(6, ':').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let is_account = id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_digit());
    (arn_service == service && partition.starts_with("aws") && is_account)
        .then(|| (Account { partition: partition.into(), id: id.into() }, resource))
}

fn parse_iam_name(text: &str) -> Option<String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c);
    ((1..=64).contains(&text.len()) && text.chars().all(is_allowed)).then(|| text.to_owned())
}

impl FromStr for Grantee {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let (account, resource) = split_arn(text, "iam").unzip();
        let parse_resource = || {
            let (kind, path) = match resource.unwrap_or(text).split_once('/')? {
                ("user", path) => (PrincipalType::User, path),
                ("role", path) => (PrincipalType::Role, path),
                _ => return None,
            };
            Some(Self { account, kind, name: parse_iam_name(path.rsplit('/').next()?)? })
        };
        parse_resource().ok_or_else(|| {
            let remedy = "write user/NAME, role/NAME or an ARN that starts with arn:aws:iam::";
            InvalidValue::new(text, "an IAM user or role", remedy)
        })
    }
}

impl Subject {
    /// `None` for a Group.
    pub fn to_grantee(&self) -> Option<Grantee> {
        let kind = match self.subject_type {
            SubjectType::User => PrincipalType::User,
            SubjectType::Role | SubjectType::ServiceAccount => PrincipalType::Role,
            SubjectType::Group => return None,
        };
        match parse_iam_name(&self.name) {
            Some(name) => Some(Grantee { account: None, kind, name }),
            None => self.name.parse().ok().filter(|grantee: &Grantee| grantee.kind == kind),
        }
    }
}

/// Parses the ARN that `GetCallerIdentity` returns.
impl FromStr for Principal {
    type Err = InvalidValue;

    fn from_str(arn: &str) -> Result<Self, InvalidValue> {
        let parse_user = || match arn.parse().ok()? {
            Grantee { account, kind: kind @ PrincipalType::User, name } => {
                Some(Self { account: account?, kind, name, session: None })
            }
            _ => None,
        };
        let parse_role = || {
            let (account, resource) = split_arn(arn, "sts")?;
            let (name, session) = resource.strip_prefix("assumed-role/")?.split_once('/')?;
            let name = parse_iam_name(name)?;
            let session = Some(parse_iam_name(session)?);
            Some(Self { account, kind: PrincipalType::Role, name, session })
        };
        parse_user().or_else(parse_role).ok_or_else(|| {
            InvalidValue::new(
                arn,
                "an IAM user or role",
                "authenticate as an IAM user or an assumed role",
            )
        })
    }
}

impl fmt::Display for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { account: Account { partition, id }, name, session, .. } = self;
        match session {
            Some(session) => write!(f, "arn:{partition}:sts::{id}:assumed-role/{name}/{session}"),
            None => write!(f, "arn:{partition}:iam::{id}:user/{name}"),
        }
    }
}
