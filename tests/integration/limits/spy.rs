//! Observes every DynamoDB request, including writes that are later overwritten.

use std::{fmt, sync::Arc};

use aws_sdk_dynamodb::Client;
use aws_smithy_runtime_api::client::{
    http::{HttpConnector, HttpConnectorFuture},
    orchestrator::HttpRequest,
};
use towpath::{
    clients::secrets::LocalSecrets,
    engine::{Engine, EngineDependencies},
    render::LocalRenderer,
    store::{
        Store,
        embedded::{EmbeddedDatabase, parse_request},
    },
};

use crate::harness::TestContext;

/// Called with each request's operation name and JSON body.
type Observer = dyn Fn(&str, &str) + Send + Sync;

struct Spy(EmbeddedDatabase, Box<Observer>);

impl fmt::Debug for Spy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spy")
    }
}

impl HttpConnector for Spy {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let (operation, body) = parse_request(&request);
        self.1(&operation, &body);
        self.0.call(request)
    }
}

/// Simulates a cold start, and passes every later DynamoDB request to `observer`.
pub fn restart_with_observer(
    context: &mut TestContext,
    observer: impl Fn(&str, &str) + Send + Sync + 'static,
) {
    let config = EmbeddedDatabase::build_config(Spy(context.database.clone(), Box::new(observer)));
    let clock = context.clock.clone();
    context.engine = Engine::new(EngineDependencies {
        store: Store::new(Client::from_conf(config.build()), "towpath"),
        queue: context.queue.clone(),
        secrets: Arc::new(LocalSecrets),
        renderer: Arc::new(LocalRenderer::from_path_variable()),
        clock: Arc::new(move || clock.now()),
        aws: None,
    });
}
