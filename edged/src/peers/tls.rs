//! Mutual TLS between hosts: a host's identity, and the blocking connection that a move uses.
//!
//! Every host of a host pool has a certificate from the pool's own authority, for a DNS name that is
//! derived from the host's name. So a host can only claim the name that it was issued for.

use super::frames::{Frame, Hello, Purpose};
use anyhow::{Context, Result, bail, ensure};
use ring::digest::{SHA256, digest};
use rustls::client::{Resumption, verify_server_name};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};
use rustls::{Connection, StreamOwned};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

/// How long a connection may take from its first packet until its host is known.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// How long each read or write of a `Channel` may take, until `set_timeout`.
const CHANNEL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HELLO_SIZE: u64 = 1024;

/// The body of `/peers`.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub name: String,
    /// With port 0, the kernel chooses one.
    pub listen: SocketAddr,
    /// In PEM: the authority's certificate, this host's, and this host's key.
    pub ca: String,
    pub cert: String,
    pub key: String,
}

fn dns_name(host: &str) -> Result<ServerName<'static>> {
    let hash = hex::encode(&digest(&SHA256, host.as_bytes()).as_ref()[..16]);
    Ok(format!("{hash}.host.edgectl").try_into()?)
}

fn check_name(certificate: Option<&CertificateDer>, host: &str) -> Result<()> {
    let certificate = ParsedCertificate::try_from(certificate.context("there is no certificate")?)?;
    let is_named = verify_server_name(&certificate, &dns_name(host)?).is_ok();
    ensure!(is_named, "the certificate is not that of host {host:.64}");
    Ok(())
}

/// Fails unless the far end of a finished handshake has this host's certificate.
pub fn check_peer(tls: &Connection, host: &str) -> Result<()> {
    check_name(tls.peer_certificates().and_then(<[_]>::first), host)
}

#[derive(Clone)]
pub struct Identity {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Identity {
    pub fn new(settings: &Settings) -> Result<Self> {
        let certificates = |pem: &str| -> Result<Vec<_>, _> {
            CertificateDer::pem_slice_iter(pem.as_bytes()).collect()
        };
        let mut roots = RootCertStore::empty();
        for authority in certificates(&settings.ca).context("bad `ca`")? {
            roots.add(authority).context("bad `ca`")?;
        }
        let roots = Arc::new(roots);
        let chain = certificates(&settings.cert).context("bad `cert`")?;
        check_name(chain.first(), &settings.name).context("bad `cert`")?;
        let key = PrivateKeyDer::from_pem_slice(settings.key.as_bytes()).context("bad `key`")?;

        #[expect(deprecated, reason = "ring has no post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.build().context("bad `ca`")?)
            .with_single_cert(chain.clone(), key.clone_key())
            .context("bad `key`")?;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        client.resumption = Resumption::disabled();
        Ok(Self { client: Arc::new(client), server: Arc::new(server) })
    }

    pub fn accept(&self) -> Result<Connection> {
        Ok(ServerConnection::new(self.server.clone())?.into())
    }

    /// The handshake succeeds only with the host of this name.
    pub fn dial(&self, host: &str) -> Result<Connection> {
        Ok(ClientConnection::new(self.client.clone(), dns_name(host)?)?.into())
    }
}

/// A blocking connection to a verified host, for a move. Call `flush` to learn whether a write failed.
pub struct Channel(Side);

enum Side {
    Client(StreamOwned<ClientConnection, TcpStream>),
    Server(StreamOwned<ServerConnection, TcpStream>),
}

impl Channel {
    pub(super) fn new(tls: Connection, socket: TcpStream) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        socket.set_nodelay(true)?;
        let channel = Self(match tls {
            Connection::Client(tls) => Side::Client(StreamOwned::new(tls, socket)),
            Connection::Server(tls) => Side::Server(StreamOwned::new(tls, socket)),
        });
        channel.set_timeout(CHANNEL_TIMEOUT)?;
        Ok(channel)
    }

    /// Returns once the far host has accepted this host's certificate too.
    pub(super) fn connect(
        identity: &Identity,
        own_name: &str,
        host: &str,
        address: SocketAddr,
    ) -> Result<Self> {
        let socket = TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT)?;
        let mut channel = Self::new(identity.dial(host)?, socket)?;
        channel.set_timeout(HANDSHAKE_TIMEOUT)?;
        channel.greet(own_name)?;
        let mut size = [0; 4];
        channel.read_exact(&mut size)?;
        let mut hello = size.to_vec();
        let size = u64::from(u32::from_le_bytes(size)).min(MAX_HELLO_SIZE);
        (&mut channel).take(size).read_to_end(&mut hello)?;
        let Some(Frame::Hello(_)) = Frame::parse(&mut &hello[..])? else {
            bail!("it did not answer the greeting");
        };
        channel.set_timeout(CHANNEL_TIMEOUT)?;
        Ok(channel)
    }

    pub(super) fn greet(&mut self, own_name: &str) -> io::Result<()> {
        let mut hello = Vec::new();
        let purpose = Purpose::Move;
        Frame::Hello(Hello { purpose, incarnation: 0, host: own_name }).write(&mut hello);
        self.write_all(&hello)?;
        self.flush()
    }

    /// Limits the time of each read and each write.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        let socket = match &self.0 {
            Side::Client(stream) => &stream.sock,
            Side::Server(stream) => &stream.sock,
        };
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))
    }
}

impl Read for Channel {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            Side::Client(stream) => stream.read(buffer),
            Side::Server(stream) => stream.read(buffer),
        }
    }
}

impl Write for Channel {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Side::Client(stream) => stream.write(data),
            Side::Server(stream) => stream.write(data),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match &mut self.0 {
            Side::Client(stream) => stream.flush(),
            Side::Server(stream) => stream.flush(),
        }
    }
}
