//! Stands in for `tls.rs` in a build without the `tls` feature.

use tokio::net::TcpStream;

use crate::kafka::settings::Tls;
use crate::{Error, Result};

pub(super) async fn start(_: TcpStream, _: &str, tls: &Tls) -> Result<TcpStream> {
    match *tls {}
}

pub(super) fn broken(error: std::io::Error) -> Error {
    super::network(error)
}
