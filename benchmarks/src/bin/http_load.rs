//! Keeps HTTP clients busy: each sends its next request when its last has been answered.
//!
//! It polls, so that no server pays for waking it. The clock starts once all have had an answer.

use anyhow::{Context, Result, ensure};
use benchmarks::Tally;
use clap::Parser;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ClientConnection, DigitallySignedStruct, SignatureScheme};
use socket2::{Domain, Socket, Type};
use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{path::PathBuf, sync::Arc};

#[derive(Parser)]
struct Options {
    target: SocketAddr,
    clients: usize,
    seconds: f64,
    /// A file with the request's bytes
    request: PathBuf,
    /// What a right answer's body starts with
    expect: String,
    #[arg(long)]
    tls: bool,
    /// Wait for the server to close after each answer, and come again as a new client
    #[arg(long)]
    reconnect: bool,
    /// Stop after each client's first answer, print a line, and stay connected until input ends
    #[arg(long)]
    hold: bool,
}

/// Checking the server's signature would only slow the generator.
#[derive(Debug)]
struct Trusting;

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}

/// Leaves a server no choice, so that all do the same work.
#[expect(deprecated, reason = "no server here has a post-quantum key exchange")]
fn tls_config() -> Result<Arc<ClientConfig>> {
    let provider = CryptoProvider {
        cipher_suites: vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        kx_groups: vec![ring::kx_group::X25519],
        ..ring::default_provider()
    };
    let mut config = ClientConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Trusting))
        .with_no_client_auth();
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config.into())
}

struct Client {
    socket: Socket,
    tls: Option<ClientConnection>,
    unsent: Vec<u8>,
    received: Vec<u8>,
    asked: Instant,
    is_closed: bool,
}

impl Client {
    fn ask(&mut self, request: &[u8]) -> Result<()> {
        self.asked = Instant::now();
        self.received.clear();
        match &mut self.tls {
            Some(tls) => tls.writer().write_all(request)?,
            None => self.unsent.extend(request),
        }
        self.write()
    }

    fn write(&mut self) -> Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut self.unsent)?;
        }
        while !self.unsent.is_empty() {
            match self.socket.send_with_flags(&self.unsent, nix::libc::MSG_NOSIGNAL) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                sent => drop(self.unsent.drain(..sent?)),
            }
        }
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<()> {
        let mut data = match self.socket.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            len => &buffer[..len?],
        };
        self.is_closed = data.is_empty();
        let Some(tls) = &mut self.tls else { return Ok(self.received.write_all(data)?) };
        while !data.is_empty() && tls.read_tls(&mut data)? > 0 {
            let (start, more) =
                (self.received.len(), tls.process_new_packets()?.plaintext_bytes_to_read());
            self.received.resize(start + more, 0);
            tls.reader().read_exact(&mut self.received[start..])?;
        }
        Ok(())
    }

    fn has_answer(&self, expect: &str) -> Result<bool> {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(start) = head.parse(&self.received)? else {
            return Ok(false);
        };
        let length =
            head.headers.iter().find(|each| each.name.eq_ignore_ascii_case("content-length"));
        let length: usize = str::from_utf8(length.context("no length")?.value)?.parse()?;
        let Some(body) = self.received.get(start..start + length) else { return Ok(false) };
        ensure!(head.code == Some(200) && body.starts_with(expect.as_bytes()), "a wrong answer");
        Ok(true)
    }
}

fn main() -> Result<()> {
    const SETUP: Duration = Duration::from_secs(60);
    let options = Options::parse();
    let (config, request) = (tls_config()?, std::fs::read(&options.request)?);
    let epoll = Epoll::new(EpollCreateFlags::empty())?;
    let connect = |index: usize| -> Result<Client> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
        socket.set_tcp_nodelay(true)?;
        let _ = socket.connect(&options.target.into());
        let flags = EpollFlags::EPOLLIN | EpollFlags::EPOLLOUT;
        epoll.add(&socket, EpollEvent::new(flags, index as u64))?;
        let name = ServerName::try_from("localhost")?;
        let tls = options.tls.then(|| ClientConnection::new(config.clone(), name)).transpose()?;
        let mut client = Client {
            socket,
            tls,
            unsent: Vec::new(),
            received: Vec::new(),
            asked: Instant::now(),
            is_closed: false,
        };
        client.ask(&request).map(|()| client)
    };

    let (mut clients, mut has_begun) = (Vec::new(), vec![false; options.clients]);
    let (mut tally, mut begun, mut length) = (Tally::default(), 0, SETUP);
    let (mut events, mut buffer) = ([EpollEvent::empty(); 256], vec![0; 1 << 16]);
    while tally.start.elapsed() < length {
        // A few at a time, or a peer's listen queue would overflow.
        while clients.len() < options.clients.min(begun + 16) {
            clients.push(connect(clients.len())?);
        }
        let before = Instant::now();
        let count = epoll.wait(&mut events, EpollTimeout::ZERO)?;
        tally.idle += before.elapsed() * u32::from(count == 0);
        for event in &events[..count] {
            let index = event.data() as usize;
            let client = &mut clients[index];
            client.read(&mut buffer)?;
            client.write()?;
            if event.events().contains(EpollFlags::EPOLLOUT) == client.unsent.is_empty() {
                let mut flags = EpollFlags::EPOLLIN;
                flags.set(EpollFlags::EPOLLOUT, !client.unsent.is_empty());
                epoll.modify(&client.socket, &mut EpollEvent::new(flags, event.data()))?;
            }
            let has_answer = client.has_answer(&options.expect)?;
            ensure!(!client.is_closed || (has_answer && options.reconnect), "the server closed");
            if !has_answer || options.reconnect != client.is_closed {
                continue;
            }
            tally.answered(client.asked);
            if options.reconnect {
                *client = connect(index)?;
            } else if !options.hold {
                client.ask(&request)?;
            }
            if !std::mem::replace(&mut has_begun[index], true) {
                begun += 1;
                if begun == options.clients {
                    (tally, length) = (Tally::default(), Duration::from_secs_f64(options.seconds));
                }
            }
        }
    }
    ensure!(begun == options.clients, "only {begun} clients were answered");
    tally.failed += clients.iter().filter(|client| client.asked < tally.start).count();
    tally.print();
    if options.hold {
        std::io::stdin().read_to_end(&mut buffer)?;
    }
    Ok(())
}
