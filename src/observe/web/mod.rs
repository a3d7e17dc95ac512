//! Serves `run --listen`: the metrics, the probes, the status and the status page. The server has a
//! thread of its own and answers from the latest sample, so no client can slow the stream or cause
//! a query.

mod metrics;
mod page;
mod process;
mod readiness;
mod sampler;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::json;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tracing::{debug, error, info};

pub use self::process::Process;
use self::sampler::Sample;
use super::meters::Readiness;
use super::status_reader::StatusReader;
use crate::model::error::{Error, Result};

/// A connection beyond this number closes the oldest, so that idle clients cannot keep a probe out.
const MOST_CLIENTS: usize = 128;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";

pub fn listen(address: &str, process: Process, status_reader: StatusReader) -> Result<()> {
    let refused = |error| {
        Error::usage(format!("cannot listen on {address}: {error}"))
            .next("give --listen a free address, such as 127.0.0.1:9464 or [::1]:9464")
    };
    let listener = bind(address).map_err(refused)?;
    listener.set_nonblocking(true).map_err(refused)?;
    info!("listening on http://{}", listener.local_addr().map_err(refused)?);

    let meters = Arc::clone(&process.meters);
    // This task shares the stream's thread, so the heartbeats stop if that thread is blocked.
    tokio::spawn(async move {
        loop {
            meters.beat(Instant::now());
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    let process = Arc::new(process);
    let standby = Arc::clone(&process);
    std::thread::spawn(move || readiness::watch_kafka(&standby));
    std::thread::spawn(move || {
        if let Err(cause) = sample_and_serve(listener, &process, status_reader) {
            error!("cannot serve --listen: {cause}");
        }
    });
    Ok(())
}

/// `:PORT` means every address of both families, or of IPv4 alone if the kernel has no IPv6.
fn bind(address: &str) -> std::io::Result<std::net::TcpListener> {
    let Some(port) = address.strip_prefix(':') else { return std::net::TcpListener::bind(address) };
    let port = port.parse().map_err(std::io::Error::other)?;
    let Ok(socket) = Socket::new(Domain::IPV6, Type::STREAM, None) else {
        return std::net::TcpListener::bind((Ipv4Addr::UNSPECIFIED, port));
    };
    socket.set_only_v6(false)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    socket.listen(MOST_CLIENTS as i32)?;
    Ok(socket.into())
}

fn sample_and_serve(
    listener: std::net::TcpListener,
    process: &Arc<Process>,
    status_reader: StatusReader,
) -> std::io::Result<()> {
    let (samples, latest) = watch::channel(Sample::default());
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        tokio::join!(
            sampler::run(status_reader, &process.meters, samples),
            serve(listener, process, latest)
        );
        Ok(())
    })
}

async fn serve(listener: TcpListener, process: &Arc<Process>, latest: watch::Receiver<Sample>) {
    let mut clients = VecDeque::<AbortHandle>::new();
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                debug!("cannot accept an HTTP client: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        clients.retain(|client| !client.is_finished());
        if clients.len() == MOST_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            oldest.abort();
        }
        let (process, latest) = (Arc::clone(process), latest.clone());
        let service = service_fn(move |request: hyper::Request<_>| {
            let response =
                respond(request.method(), request.uri().path(), &process, &latest.borrow());
            async { Ok::<_, Infallible>(response) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(32 << 10)
            .serve_connection(TokioIo::new(socket), service);
        clients.push_back(
            tokio::spawn(tokio::time::timeout(REQUEST_TIMEOUT, connection)).abort_handle(),
        );
    }
}

fn respond(method: &Method, path: &str, process: &Process, sample: &Sample) -> Response<String> {
    let Readiness { is_ready, text: state } = process.meters.readiness();
    let is_stuck = process.meters.is_stuck(Instant::now());
    let (status, kind, body) = match path {
        _ if !matches!(*method, Method::GET | Method::HEAD) => {
            (StatusCode::METHOD_NOT_ALLOWED, TEXT, "read-only\n".into())
        }
        "/" => (StatusCode::OK, "text/html; charset=utf-8", page::render(process, sample)),
        "/metrics" => match metrics::render(process, sample) {
            Ok(text) => (StatusCode::OK, prometheus::TEXT_FORMAT, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, TEXT, error.to_string()),
        },
        "/status" => (StatusCode::OK, "application/json", status_json(process, sample)),
        "/healthz" | "/readyz" if is_stuck => {
            (StatusCode::SERVICE_UNAVAILABLE, TEXT, "stuck\n".into())
        }
        "/healthz" => (StatusCode::OK, TEXT, "ok\n".into()),
        "/readyz" if is_ready => (StatusCode::OK, TEXT, format!("{state}\n")),
        "/readyz" => (StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{state}\n")),
        _ => {
            (StatusCode::NOT_FOUND, TEXT, "try /, /metrics, /status, /healthz or /readyz\n".into())
        }
    };
    let response = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, kind)
        .header(CACHE_CONTROL, "no-store")
        .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
        .header(
            CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
        );
    response.body(body).expect("its headers are constants")
}

fn status_json(Process { meters, delivery, .. }: &Process, sample: &Sample) -> String {
    let mut json = sample.status(meters).map_or(json!({}), |status| status.to_json());
    json["health"] = sample.health(meters).to_json();
    json["process"] = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "state": meters.readiness().text,
        "leader": meters.role().holds_slot(),
        "delivery": delivery.name(),
        "postgres_up": sample.status(meters).is_some(),
        "events_published": meters.events.get(),
        "buffer_bytes": meters.buffer_bytes.get(),
    });
    json.to_string()
}
