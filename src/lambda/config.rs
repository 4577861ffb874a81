//! Builds a [`Function`] from the environment variables that the template sets.

use std::{fmt::Display, str::FromStr, sync::Arc, time::Duration};

use aws_config::{
    BehaviorVersion, Region, SdkConfig, environment::EnvironmentVariableCredentialsProvider,
    timeout::TimeoutConfig,
};
use jiff::{SignedDuration, Timestamp};
use url::Url;

use super::{Authenticator, Function, render::RenderFunction};
use crate::{
    clients::{
        aws::format_function_name,
        identity::{Audience, Sts},
        queue::Sqs,
        secrets::AwsSecrets,
    },
    domain::access::TrustConfig,
    engine::{Engine, EngineDependencies},
    model::{Account, Grantee, PrincipalType, Span, Worker},
    render::LocalRenderer,
    store::Store,
};

/// AWS responds in milliseconds, so a stalled attempt times out early and is retried.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);

type Lookup<'a> = &'a (dyn Fn(&str) -> Option<String> + Sync);

/// Every error names the variable.
struct Variables<'a>(Lookup<'a>);

impl Variables<'_> {
    fn parse_optional<T: FromStr<Err: Display>>(&self, name: &str) -> Result<Option<T>, String> {
        let text = self.0(name).filter(|text| !text.trim().is_empty());
        text.map(|text| text.trim().parse().map_err(|reason| format!("{name}: {reason}")))
            .transpose()
    }

    fn parse_required<T: FromStr<Err: Display>>(&self, name: &str) -> Result<T, String> {
        self.parse_optional(name)?.ok_or_else(|| format!("the variable {name} is not set"))
    }

    /// Reads the standard AWS SDK endpoint override for `service`.
    fn get_endpoint_url(&self, service: &str) -> Result<Option<Url>, String> {
        let service_endpoint = self.parse_optional(&format!("AWS_ENDPOINT_URL_{service}"))?;
        Ok(service_endpoint.or(self.parse_optional("AWS_ENDPOINT_URL")?))
    }
}

struct Grantees(Vec<Grantee>);

impl FromStr for Grantees {
    type Err = crate::model::InvalidValue;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split(',').map(|item| item.trim().parse()).collect::<Result<_, _>>().map(Self)
    }
}

/// No request is made until every variable has been read.
pub(super) async fn load_function(lookup: Lookup<'_>) -> Result<Function, String> {
    let variables = &Variables(lookup);
    Ok(match variables.parse_required::<String>("TOWPATH_FUNCTION")?.as_str() {
        "webhook" => Function::Webhook(build_engine(variables).await?),
        "reconcile" => Function::Worker(build_engine(variables).await?, Worker::Reconcile),
        "promote" => Function::Worker(build_engine(variables).await?, Worker::Promote),
        "schedule" => {
            let Span(poll_interval) = variables.parse_required("TOWPATH_POLL_INTERVAL")?;
            if poll_interval < SignedDuration::from_mins(1) {
                return Err("TOWPATH_POLL_INTERVAL must be at least 1m".to_owned());
            }
            Function::Schedule(build_engine(variables).await?, poll_interval)
        }
        "api" => {
            let authenticator = Box::new(build_authenticator(variables)?);
            Function::Api(build_engine(variables).await?, authenticator)
        }
        // Lambda adds a layer's binaries to PATH.
        "render" => Function::Render(Arc::new(LocalRenderer::from_path_variable())),
        _ => {
            let function_names = "webhook, reconcile, promote, schedule, api or render";
            return Err(format!("TOWPATH_FUNCTION must be {function_names}"));
        }
    })
}

fn build_authenticator(variables: &Variables) -> Result<Authenticator, String> {
    let get_variable = |name| variables.parse_required::<String>(name);
    let home_account = Account {
        partition: get_variable("TOWPATH_PARTITION")?,
        id: get_variable("TOWPATH_ACCOUNT")?,
    };
    let audience = Audience::new(
        &home_account.id,
        &get_variable("AWS_REGION")?,
        &get_variable("TOWPATH_STACK")?,
    );
    let Grantees(admins) = variables.parse_required("TOWPATH_ADMINS")?;
    let sign_on_roles = variables.parse_optional("TOWPATH_SIGN_ON_ROLES")?;
    let session_roles = sign_on_roles.map_or_default(|Grantees(roles)| roles);
    if session_roles.iter().any(|role| role.kind != PrincipalType::Role) {
        return Err("TOWPATH_SIGN_ON_ROLES may list only roles".to_owned());
    }
    let sts = Sts::new(audience, variables.get_endpoint_url("STS")?);
    Ok(Authenticator {
        sts,
        trust: TrustConfig { default_account: home_account, admins, session_roles },
    })
}

async fn build_engine(variables: &Variables<'_>) -> Result<Arc<Engine>, String> {
    let get_variable = |name| variables.parse_required::<String>(name);
    let region = get_variable("AWS_REGION")?;
    let stack = get_variable("TOWPATH_STACK")?;
    let table = get_variable("TOWPATH_TABLE")?;
    let reconcile_url = get_variable("TOWPATH_RECONCILE_QUEUE")?;
    let promote_url = get_variable("TOWPATH_PROMOTE_QUEUE")?;
    let bucket = get_variable("TOWPATH_RENDER_BUCKET")?;
    let s3_endpoint = variables.get_endpoint_url("S3")?;

    let aws = load_aws_config(region).await;
    let store = Store::new(aws_sdk_dynamodb::Client::new(&aws), table);
    // This also opens the connection that the first event would otherwise wait for.
    store.check_format().await.map_err(|error| error.to_string())?;
    let renderer =
        RenderFunction::new(&aws, format_function_name(&stack, "render"), &bucket, s3_endpoint)?;
    Ok(Arc::new(Engine::new(EngineDependencies {
        store,
        queue: Arc::new(Sqs::new(&aws, reconcile_url, promote_url)),
        secrets: Arc::new(AwsSecrets::new(&aws, &stack)),
        renderer: Arc::new(renderer),
        clock: Arc::new(Timestamp::now),
        aws: Some(aws),
    })))
}

/// Lambda provides the role's credentials in environment variables, so no other provider is used.
async fn load_aws_config(region: String) -> SdkConfig {
    aws_config::defaults(BehaviorVersion::latest())
        .region(Region::new(region))
        .credentials_provider(EnvironmentVariableCredentialsProvider::new())
        .timeout_config(TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build())
        .load()
        .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn invalid_value_error_names_variable() {
        // `TOWPATH_TABLE` is unset, so that every case fails before sending a request.
        let valid_variables = [
            ("TOWPATH_STACK", "towpath"),
            ("TOWPATH_PARTITION", "aws"),
            ("TOWPATH_ACCOUNT", "111111111111"),
            ("TOWPATH_ADMINS", "role/Admin, user/ops"),
            ("AWS_REGION", "eu-west-1"),
        ];
        for (function, name, value) in [
            ("api", "TOWPATH_FUNCTION", "everything"),
            ("api", "TOWPATH_ADMINS", " "),
            ("api", "TOWPATH_ADMINS", "role/Admin,ops"),
            ("api", "TOWPATH_SIGN_ON_ROLES", "user/ops"),
            ("api", "AWS_ENDPOINT_URL_STS", "sts"),
            ("api", "TOWPATH_TABLE", ""),
            ("schedule", "TOWPATH_POLL_INTERVAL", "often"),
            ("schedule", "TOWPATH_POLL_INTERVAL", "0m"),
        ] {
            let lookup = |requested_name: &str| {
                let mut variables = [(name, value), ("TOWPATH_FUNCTION", function)]
                    .into_iter()
                    .chain(valid_variables);
                variables
                    .find(|(name, _)| *name == requested_name)
                    .map(|(_, value)| value.to_owned())
            };
            let reason = load_function(&lookup).await.err().expect("the configuration is rejected");
            assert!(reason.contains(name), "{name}={value}: {reason}");
        }
    }
}
