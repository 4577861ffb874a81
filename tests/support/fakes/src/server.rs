//! The loopback HTTP server of every fake, with request logging and fault injection.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::{Request, State},
    http::StatusCode,
    middleware,
    middleware::Next,
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use tokio::{net::TcpListener, sync::watch, task::JoinHandle};

const BIND_TIMEOUT: Duration = Duration::from_mins(10);

/// A fault to inject into one request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HttpFault {
    /// Responds with this status. The request has no effect.
    Status(u16),
    /// Responds 429 with `Retry-After` in seconds. The request has no effect.
    RateLimited(u32),
    /// Takes effect, then responds 502.
    LostResponse,
    /// Responds 504, and takes effect at [`Server::apply_late_requests`].
    AppliedLate,
}

type ResponseFuture = Pin<Box<dyn Future<Output = Response> + Send>>;

/// A request that was received but not yet executed.
pub struct InterceptedRequest {
    /// `METHOD /path?query`.
    pub request_line: String,
    pub body: Bytes,
    /// Executes the request. May be dropped, or awaited even after the client disconnects.
    pub effect: ResponseFuture,
}

type Handler = Arc<dyn Fn(InterceptedRequest) -> ResponseFuture + Send + Sync>;
type FaultRule = Box<dyn FnMut(&str) -> Option<HttpFault> + Send>;

struct ServerState {
    request_log: Vec<String>,
    fault_rule: Option<FaultRule>,
    handler: Option<Handler>,
    latency: Duration,
    late_requests: Vec<JoinHandle<()>>,
    release_signal: watch::Sender<()>,
}

/// Stops when it is dropped.
pub struct Server {
    address: SocketAddr,
    state: Arc<Mutex<ServerState>>,
    task: JoinHandle<()>,
}

impl Server {
    /// Binds a free port and serves the router that `build_router` returns for that address.
    pub async fn start(build_router: impl FnOnce(SocketAddr) -> Router) -> Self {
        Self::start_at(0, build_router).await
    }

    /// Listens on loopback `port`, or on a free port if it is 0. Waits while another test uses `port`.
    pub async fn start_at(port: u16, build_router: impl FnOnce(SocketAddr) -> Router) -> Self {
        let listener = bind_port(port).await;
        let address = listener.local_addr().unwrap();
        let state = Arc::new(Mutex::new(ServerState {
            request_log: Vec::new(),
            fault_rule: None,
            handler: None,
            latency: Duration::ZERO,
            late_requests: Vec::new(),
            release_signal: watch::Sender::new(()),
        }));
        let router = build_router(address)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .layer(middleware::from_fn_with_state(state.clone(), intercept_request));
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        let task = tokio::spawn(async move { axum::serve(listener, router).await.unwrap() });
        Self { address, state, task }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// The requests since the last call, each as `METHOD /path?query`.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().request_log)
    }

    /// Calls `rule` with each request's `METHOD /path?query`, until [`Self::clear_faults`].
    pub fn fail_when(&self, rule: impl FnMut(&str) -> Option<HttpFault> + Send + 'static) {
        self.state.lock().unwrap().fault_rule = Some(Box::new(rule));
    }

    /// Fails the next request that contains `needle`.
    pub fn fail_once(&self, needle: &'static str, http_fault: HttpFault) {
        let mut pending_fault = Some(http_fault);
        self.fail_when(move |request| pending_fault.take_if(|_| request.contains(needle)));
    }

    /// Routes every later request to `handler`, which decides if and when it takes effect.
    pub fn set_handler<F>(&self, handler: impl Fn(InterceptedRequest) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Response> + Send + 'static,
    {
        self.state.lock().unwrap().handler =
            Some(Arc::new(move |request| Box::pin(handler(request))));
    }

    pub fn start_outage(&self) {
        self.fail_when(|_| Some(HttpFault::Status(503)));
    }

    pub fn clear_faults(&self) {
        self.state.lock().unwrap().fault_rule = None;
    }

    /// Delays every request by `latency`.
    pub fn set_latency(&self, latency: Duration) {
        self.state.lock().unwrap().latency = latency;
    }

    /// Executes the requests deferred by [`HttpFault::AppliedLate`], and waits for them.
    pub async fn apply_late_requests(&self) {
        let late_requests = {
            let mut state = self.state.lock().unwrap();
            state.release_signal.send_replace(());
            std::mem::take(&mut state.late_requests)
        };
        for request in late_requests {
            request.await.unwrap();
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn bind_port(port: u16) -> TcpListener {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
            Ok(listener) => return listener,
            Err(error) if error.kind() == ErrorKind::AddrInUse && Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Err(error) => panic!("failed to bind 127.0.0.1:{port}: {error}"),
        }
    }
}

async fn intercept_request(
    State(state): State<Arc<Mutex<ServerState>>>,
    request: Request,
    next: Next,
) -> Response {
    let request_line = format!("{} {}", request.method(), request.uri());
    let handler = state.lock().unwrap().handler.clone();
    if let Some(handler) = handler {
        let (request, body) = buffer_body(request).await;
        return handler(InterceptedRequest {
            request_line,
            body,
            effect: Box::pin(next.run(request)),
        })
        .await;
    }
    let (http_fault, latency) = {
        let mut state = state.lock().unwrap();
        let http_fault = state.fault_rule.as_mut().and_then(|rule| rule(&request_line));
        state.request_log.push(request_line);
        (http_fault, state.latency)
    };
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    let Some(http_fault) = http_fault else {
        return next.run(request).await;
    };
    let (request, _) = buffer_body(request).await;
    match http_fault {
        HttpFault::Status(status) => StatusCode::from_u16(status).unwrap().into_response(),
        HttpFault::RateLimited(seconds) => {
            (StatusCode::TOO_MANY_REQUESTS, [("retry-after", seconds.to_string())]).into_response()
        }
        HttpFault::LostResponse => {
            next.run(request).await;
            StatusCode::BAD_GATEWAY.into_response()
        }
        HttpFault::AppliedLate => {
            let mut state = state.lock().unwrap();
            let mut release_signal = state.release_signal.subscribe();
            state.late_requests.push(tokio::spawn(async move {
                if release_signal.changed().await.is_ok() {
                    next.run(request).await;
                }
            }));
            StatusCode::GATEWAY_TIMEOUT.into_response()
        }
    }
}

/// Reading the body first keeps the connection usable, and lets a late request outlive it.
async fn buffer_body(request: Request) -> (Request, Bytes) {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
    (Request::from_parts(head, Body::from(body.clone())), body)
}
