//! Resolves the server that the CLI connects to.

use std::{ffi::OsString, path::PathBuf, sync::Arc};

use super::{args::CommonArgs, failure::Failure};
use crate::api_client::{ApiClient, LocalTransport, StackTransport};

pub const STACK_VARIABLE: &str = "TOWPATH_STACK";
const DEFAULT_DATA_DIRECTORY: &str = ".towpath";

#[derive(Debug)]
pub enum ServerTarget {
    Stack(String),
    Data(PathBuf),
}

impl ServerTarget {
    /// Either flag overrides both environment variables. A stack together with a data directory is
    /// an error, because either may be production.
    pub fn resolve(
        common: &CommonArgs,
        get_variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, Failure> {
        let get_non_empty = |name| get_variable(name).filter(|value| !value.is_empty());
        let (stack, data) = match (&common.stack, &common.data) {
            (None, None) => (
                get_non_empty(STACK_VARIABLE).map(|name| name.to_string_lossy().into_owned()),
                get_non_empty("TOWPATH_DATA").map(PathBuf::from),
            ),
            (stack, data) => (stack.clone(), data.clone()),
        };
        match (stack, data) {
            (Some(_), Some(_)) => Err(Failure::usage(
                "both a stack and a data directory are set; pass exactly one of --stack and --data",
            )),
            (Some(stack), None) => Ok(Self::Stack(stack)),
            (None, data) => Ok(Self::Data(data.unwrap_or_else(|| DEFAULT_DATA_DIRECTORY.into()))),
        }
    }

    /// The name that the dashboard shows.
    pub fn get_display_name(&self) -> &str {
        match self {
            Self::Data(_) => "local",
            Self::Stack(name) => name,
        }
    }

    pub async fn connect(&self) -> Result<ApiClient, Failure> {
        Ok(ApiClient::new(match self {
            Self::Data(directory) => Arc::new(LocalTransport::new(directory)?),
            Self::Stack(name) => Arc::new(StackTransport::connect(name).await?),
        }))
    }
}
