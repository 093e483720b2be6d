//! A bucket at an S3 endpoint. `rusty-s3` signs each request, and `ureq` sends it.
//!
//! Requests go only to the endpoint, with only the given credentials. They follow no redirect, and
//! use no proxy from the environment.

use super::seal::OVERHEAD;
use super::{Bucket, Condition, Fault, MAX_OBJECT_SIZE, Object, Page, Tag};
use crate::storage::lock;
use crate::telemetry::log::printable;
use anyhow::{Context, Result, ensure};
use rustls_pki_types::CertificateDer;
use rustls_pki_types::pem::PemObject;
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Credentials, S3Action, UrlStyle};
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use ureq::config::Config;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Body};

/// For one attempt, from the name's lookup to the answer's last byte.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a signature is valid, which is also how far the host's clock may be behind.
const SIGNATURE_LIFETIME: Duration = Duration::from_secs(900);
const ADDRESS_LIFETIME: Duration = Duration::from_secs(5);
const MAX_IDLE_CONNECTIONS: usize = 64;
const BUFFER_SIZE: usize = 32 << 10;
/// Few enough for a page of the longest names to be no larger than an object.
const NAMES_PER_PAGE: usize = 500;

/// The body of `/object-store`.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(crate) struct ObjectStoreSettings {
    pub endpoint: String,
    pub region: String,
    pub bucket: String,
    pub prefix: String,
    /// Whether the bucket is in the URL's path, and not in its host.
    pub path_style: bool,
    pub access_key: String,
    pub secret_key: String,
    /// The CA certificates in PEM, in place of the system's.
    pub ca: Option<String>,
    /// In hexadecimal.
    pub sealing_key: String,
}

impl ObjectStoreSettings {
    pub(in crate::storage) fn has_same_objects(&self, other: &Self) -> bool {
        let [ours, theirs] =
            [self, other].map(|it| [&it.endpoint, &it.bucket, &it.prefix, &it.sealing_key]);
        ours == theirs
    }
}

pub(super) struct S3 {
    agent: Agent,
    bucket: rusty_s3::Bucket,
    credentials: Credentials,
    /// Empty, or with a slash at its end.
    prefix: String,
}

/// `ureq` looks the endpoint up for each request, on a new thread, even with a connection open.
#[derive(Debug, Default)]
struct CachingResolver(Mutex<Option<(Instant, ResolvedSocketAddrs)>>);

impl Resolver for CachingResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        if let Some((found_at, addresses)) = &*lock(&self.0)
            && found_at.elapsed() < ADDRESS_LIFETIME
        {
            return Ok(addresses.clone());
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        *lock(&self.0) = Some((Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

fn tls_config(ca: Option<&str>, is_needed: bool) -> Result<TlsConfig> {
    let roots = match ca {
        Some(pem) => CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<_, _>>()
            .context("the object store's `ca` is not valid PEM")?,
        None if is_needed => rustls_native_certs::load_native_certs().certs,
        None => Vec::new(),
    };
    ensure!(
        !roots.is_empty() || !is_needed,
        "there is no CA certificate by which to trust the object store.\nGive one as its `ca`."
    );
    let roots: Vec<_> = roots.iter().map(|der| Certificate::from_der(der).to_owned()).collect();
    #[expect(deprecated, reason = "it has no post-quantum key exchange, but the daemon has it")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(provider)
        .build())
}

struct Answer {
    status: u16,
    tag: Option<Tag>,
    /// The bucket's region, which a redirect or a refusal may name.
    region: Option<String>,
    body: Vec<u8>,
}

impl Answer {
    fn read(response: Result<Response<Body>, ureq::Error>) -> Result<Self, Fault> {
        let failed = |error: ureq::Error| {
            let tls_error = match &error {
                ureq::Error::Io(error) => error.get_ref().and_then(|it| it.downcast_ref()),
                ureq::Error::Rustls(error) => Some(error),
                _ => None,
            };
            match (tls_error, &error) {
                (Some(error @ rustls::Error::InvalidCertificate(_)), _) => {
                    Fault::Permanent(format!("cannot be reached over TLS: {error}"))
                }
                (_, ureq::Error::Timeout(_)) => {
                    Fault::Transient("cannot be reached: it does not answer in time".into())
                }
                (_, ureq::Error::Io(error)) => {
                    Fault::Transient(format!("cannot be reached: {error}"))
                }
                _ => Fault::Transient(format!("cannot be reached: {error}")),
            }
        };
        let mut response = response.map_err(failed)?;
        let [tag, region] = ["etag", "x-amz-bucket-region"]
            .map(|name| Some(response.headers().get(name)?.to_str().ok()?.to_owned()));
        let mut body = Vec::new();
        // One byte too many is enough to fail an object's seal.
        let mut reader =
            response.body_mut().as_reader().take((MAX_OBJECT_SIZE + OVERHEAD + 1) as u64);
        reader.read_to_end(&mut body).map_err(|error| failed(error.into()))?;
        Ok(Self { status: response.status().as_u16(), tag, region, body })
    }

    /// The start of an element's text in an error's document.
    fn element(&self, name: &str) -> Option<String> {
        let document = String::from_utf8_lossy(&self.body);
        let (text, _) = document.split_once(&format!("<{name}>"))?.1.split_once('<')?;
        Some(format!("{:.64}", printable(text.as_bytes())))
    }

    fn code(&self) -> String {
        self.element("Code").unwrap_or_default()
    }

    /// For a signature in the URL, the code is only `AccessDenied`, and the message has the cause.
    /// No message is shown, since it may name the operator's account, and tenants see these errors.
    fn blames_the_clock(&self) -> bool {
        let message = self.element("Message").unwrap_or_default();
        self.code() == "RequestTimeTooSkewed"
            || ["Request has expired", "Request is not valid yet"]
                .iter()
                .any(|it| message.starts_with(it))
    }

    fn advice_on_region(&self) -> String {
        match self.region.clone().or_else(|| self.element("Region")) {
            Some(region) => format!(
                ".\nThe bucket's region is {region:.64}. Check `url` and `region` in `pool.storage`."
            ),
            None => String::new(),
        }
    }

    /// A missing bucket has the status 404 too.
    fn is_no_such_key(&self) -> bool {
        self.status == 404 && self.code() == "NoSuchKey"
    }

    fn take_tag(&mut self) -> Result<Tag, Fault> {
        self.tag.take().ok_or_else(|| Fault::Permanent("gives an object no ETag".into()))
    }

    fn fault(&self) -> Fault {
        let code = self.code();
        let shown = format!("{} {code}", self.status);
        let shown = shown.trim_end();
        match self.status {
            300..400 => Fault::Permanent(format!(
                "answers with a redirect ({shown}), which a host does not follow{}",
                self.advice_on_region()
            )),
            400 | 403 if self.blames_the_clock() => Fault::Permanent(format!(
                "refuses the time of a request ({shown}).\nCheck this host's clock, and the store's."
            )),
            401 | 403 => Fault::Permanent(format!("denies access ({shown})")),
            501 => {
                Fault::Permanent(format!("lacks conditional writes or another request ({shown})"))
            }
            // A 409 says only that another request was at work on the object, and not who won.
            408 | 409 | 429 | 500.. => Fault::Transient(format!("answers {shown}")),
            _ if code == "RequestTimeout" => Fault::Transient(format!("answers {shown}")),
            _ => Fault::Permanent(format!("answers {shown}{}", self.advice_on_region())),
        }
    }
}

impl S3 {
    pub(super) fn new(settings: &ObjectStoreSettings) -> Result<Self> {
        let ObjectStoreSettings { endpoint, region, bucket, access_key, secret_key, .. } = settings;
        let invalid =
            "the object store's endpoint is not an http or https URL that can have this bucket";
        let style = if settings.path_style { UrlStyle::Path } else { UrlStyle::VirtualHost };
        let endpoint = endpoint.parse().context(invalid)?;
        let bucket = rusty_s3::Bucket::new(endpoint, style, bucket.clone(), region.clone())
            .context(invalid)?;
        let folders = settings.prefix.split('/').filter(|it| !it.is_empty());
        let prefix: String = folders.clone().map(|folder| format!("{folder}/")).collect();
        // A URL's path would resolve these.
        ensure!(
            folders.chain([&*settings.bucket]).all(|it| !matches!(it, "" | "." | "..")),
            "the object store's bucket is empty, or it or a folder of the prefix is `.` or `..`"
        );
        let config = Agent::config_builder()
            .tls_config(tls_config(settings.ca.as_deref(), bucket.base_url().scheme() == "https")?)
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(REQUEST_TIMEOUT))
            .max_idle_connections(MAX_IDLE_CONNECTIONS)
            .max_idle_connections_per_host(MAX_IDLE_CONNECTIONS)
            .input_buffer_size(BUFFER_SIZE)
            .output_buffer_size(BUFFER_SIZE)
            .max_response_header_size(BUFFER_SIZE / 2)
            .user_agent("edgectl")
            .build();
        let agent = Agent::with_parts(config, DefaultConnector::new(), CachingResolver::default());
        Ok(Self { agent, bucket, credentials: Credentials::new(access_key, secret_key), prefix })
    }

    /// It ends with a slash.
    pub(super) fn url(&self) -> String {
        format!("{}{}", self.bucket.base_url(), self.prefix)
    }

    fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

impl Bucket for S3 {
    fn get(&self, name: &str) -> Result<Option<Object>, Fault> {
        let key = self.key(name);
        let url = self.bucket.get_object(Some(&self.credentials), &key).sign(SIGNATURE_LIFETIME);
        let mut answer = Answer::read(self.agent.get(url.as_str()).call())?;
        match answer.status {
            200 => Ok(Some(Object { tag: answer.take_tag()?, bytes: answer.body })),
            _ if answer.is_no_such_key() => Ok(None),
            _ => Err(answer.fault()),
        }
    }

    fn put(&self, name: &str, bytes: &[u8], condition: &Condition) -> Result<Option<Tag>, Fault> {
        let key = self.key(name);
        let header = match condition {
            Condition::Always => None,
            Condition::Absent => Some(("if-none-match", "*")),
            Condition::Matches(tag) => Some(("if-match", tag.as_str())),
        };
        // The condition is signed, so a request that loses it on the way is refused.
        let mut action = self.bucket.put_object(Some(&self.credentials), &key);
        if let Some((name, value)) = header {
            action.headers_mut().insert(name, value);
        }
        let mut request = self.agent.put(action.sign(SIGNATURE_LIFETIME).as_str());
        if let Some((name, value)) = header {
            request = request.header(name, value);
        }
        let mut answer = Answer::read(request.send(bytes))?;
        match answer.status {
            200 => answer.take_tag().map(Some),
            412 => Ok(None),
            _ if answer.is_no_such_key() => Ok(None),
            _ => Err(answer.fault()),
        }
    }

    fn delete(&self, name: &str) -> Result<(), Fault> {
        let key = self.key(name);
        let url = self.bucket.delete_object(Some(&self.credentials), &key).sign(SIGNATURE_LIFETIME);
        let answer = Answer::read(self.agent.delete(url.as_str()).call())?;
        let is_gone = matches!(answer.status, 200 | 204) || answer.is_no_such_key();
        if is_gone { Ok(()) } else { Err(answer.fault()) }
    }

    fn list(&self, prefix: &str, token: Option<&str>) -> Result<Page, Fault> {
        let mut action = self.bucket.list_objects_v2(Some(&self.credentials));
        action.with_prefix(self.key(prefix));
        action.with_max_keys(NAMES_PER_PAGE);
        token.into_iter().for_each(|token| action.with_continuation_token(token));
        let answer = Answer::read(self.agent.get(action.sign(SIGNATURE_LIFETIME).as_str()).call())?;
        if answer.status != 200 {
            return Err(answer.fault());
        }
        let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&answer.body)).map_err(
            |error| Fault::Permanent(format!("gives a list that is not valid: {error}")),
        )?;
        let names = page.contents.iter().filter_map(|it| it.key.strip_prefix(&self.prefix));
        Ok((names.map(String::from).collect(), page.next_continuation_token))
    }
}
