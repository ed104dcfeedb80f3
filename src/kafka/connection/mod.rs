//! Opens one connection to one broker, and reads its answers.

mod login;
mod tls;

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::ApiVersionsRequest;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::Settings;
use super::api::{self, Api, Encoder, not_kafka};
use crate::{Error, ErrorKind, Result};

/// Far more than any answer of the handshake needs, and far less than another protocol's first bytes spell.
const MAX_HANDSHAKE_BYTES: usize = 64 << 10;

impl Api for ApiVersionsRequest {
    // Newer versions add nothing that we use, and not every broker refuses them in a readable way.
    const USED: RangeInclusive<i16> = 2..=2;

    /// This is the first that we hear from whatever listens at an address. A count follows the id and the error code.
    fn is_plausible(frame: &[u8]) -> bool {
        let count = frame.get(6..).and_then(<[u8]>::first_chunk).map(|count| u32::from_be_bytes(*count));
        count.is_some_and(|count| count as usize <= frame.len())
    }
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// A connection that is ready for any request.
pub(super) struct Connection {
    pub stream: Box<dyn Stream>,
    pub encoder: Encoder,
    /// After this, no request may be sent without logging in afresh.
    pub expires_at: Option<Instant>,
}

impl Connection {
    pub async fn open(address: &str, settings: &Settings) -> Result<Self> {
        let opened = timeout(settings.connect_timeout, Self::handshake(address, settings)).await;
        opened.unwrap_or_else(|_| Err(silent_for(settings.connect_timeout)))
    }

    async fn dial(address: &str, settings: &Settings) -> Result<Box<dyn Stream>> {
        #[cfg(test)]
        if let Some(simulated) = crate::simulation::connect(address, &settings.client_id) {
            return Ok(Box::new(simulated.map_err(network)?));
        }
        let socket = TcpStream::connect(address).await.map_err(network)?;
        socket.set_nodelay(true).map_err(network)?;
        Ok(match &settings.tls {
            Some(tls) => Box::new(tls::start(socket, address, tls).await?),
            None => Box::new(socket),
        })
    }

    async fn handshake(address: &str, settings: &Settings) -> Result<Self> {
        let stream = Self::dial(address, settings).await?;
        let mut connection = Self { stream, encoder: Encoder::new(&settings.client_id), expires_at: None };
        let versions = connection.call(ApiVersionsRequest::default(), settings).await?;
        api::check(versions.error_code)?;
        connection.encoder.learn(&versions);
        if let Some(login) = &settings.login {
            connection.log_in(login, settings).await?;
        }
        Ok(connection)
    }

    /// One step of the handshake.
    async fn call<R: Api>(&mut self, request: R, settings: &Settings) -> Result<R::Response> {
        let request = self.encoder.encode(request)?;
        self.stream.write_all(&request.frame).await.map_err(tls::broken)?;
        let frame =
            read_answer(&mut self.stream, request.correlation_id, MAX_HANDSHAKE_BYTES, settings.connect_timeout);
        api::decode::<R>(frame.await?, request.version)
    }
}

/// Reads the answer to one request. Only silence times out, so that a slow link can carry a large answer.
pub(super) async fn read_answer(
    stream: &mut (impl AsyncRead + Unpin),
    correlation_id: i32,
    limit_bytes: usize,
    patience: Duration,
) -> Result<Bytes> {
    let size = within(patience, stream.read_u32()).await?;
    if tls::is_alert(size) {
        return Err(Error::failed("this port expects TLS").hint("use --security-protocol SSL or SASL_SSL"));
    }
    let size = size as usize;
    if !(4..=limit_bytes).contains(&size) || within(patience, stream.read_i32()).await? != correlation_id {
        return Err(not_kafka());
    }
    let mut frame = Vec::with_capacity(size);
    frame.extend_from_slice(&correlation_id.to_be_bytes());
    let mut rest = stream.take(size as u64 - 4);
    while frame.len() < size {
        if within(patience, rest.read_buf(&mut frame)).await? == 0 {
            return Err(closed());
        }
    }
    Ok(frame.into())
}

async fn within<T>(patience: Duration, read: impl Future<Output = io::Result<T>>) -> Result<T> {
    match timeout(patience, read).await {
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(closed()),
        Ok(outcome) => outcome.map_err(tls::broken),
        Err(_) => Err(silent_for(patience)),
    }
}

pub(super) fn network(cause: impl Display) -> Error {
    Error::new(ErrorKind::Network, cause)
}

pub(super) fn closed() -> Error {
    network("the other side closed the connection")
}

fn silent_for(patience: Duration) -> Error {
    network(format_args!("no answer within {patience:.0?}"))
}
