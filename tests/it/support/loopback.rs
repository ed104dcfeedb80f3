//! Listeners on 127.0.0.1.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread;

use tokio::net::TcpSocket;

use super::lock;

/// An address that refuses every connection. The port is bound but does not listen, so nothing else can take it.
pub fn nowhere() -> String {
    static SOCKET: LazyLock<TcpSocket> = LazyLock::new(|| {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        socket
    });
    SOCKET.local_addr().unwrap().to_string()
}

/// Serves each connection on a thread of its own, until it is dropped.
pub struct Server {
    port: u16,
    closed: Arc<AtomicBool>,
    clients: Arc<Mutex<Vec<Arc<TcpStream>>>>,
}

impl Server {
    /// The connection is closed when `serve` returns.
    pub fn start(serve: impl Fn(&TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Self { port, closed: Arc::default(), clients: Arc::default() };
        let (closed, clients, serve) = (server.closed.clone(), server.clients.clone(), Arc::new(serve));
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !closed.load(Ordering::SeqCst)) {
                let (client, clients, serve) = (Arc::new(client), clients.clone(), serve.clone());
                lock(&clients).push(client.clone());
                thread::spawn(move || {
                    client.set_nodelay(true).ok();
                    serve(&client);
                    cut(&client);
                    lock(&clients).retain(|other| !Arc::ptr_eq(other, &client));
                });
            }
        });
        server
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// Cuts the connections that are open now.
    pub fn cut_connections(&self) {
        lock(&self.clients).iter().for_each(|client| cut(client));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.closed.store(true, Ordering::SeqCst);
        TcpStream::connect(self.address()).ok(); // wakes the listener
        self.cut_connections();
    }
}

pub(super) fn cut(stream: &TcpStream) {
    stream.shutdown(Shutdown::Both).ok();
}

/// Reads and discards until the other side gives up.
pub(super) fn swallow(mut stream: &TcpStream) -> std::io::Result<()> {
    std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
}
