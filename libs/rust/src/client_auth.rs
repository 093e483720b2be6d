//! Checks clients' certificates with rustls's verifier, and logs why a certificate is refused.

use alloc::{format, string::String, sync::Arc, vec::Vec};
use core::ffi::c_char;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme};

unsafe extern "C" {
    fn fwp_log(format: *const c_char, ...);
}

/// The keys that a client's certificate may have, for the log's messages.
const KEYS: &str = "ECDSA on P-256 or P-384, Ed25519, or RSA of 2048 to 8192 bits";

fn log_refusal(cause: &str) {
    // SAFETY: the arguments fit the format.
    unsafe { fwp_log(c"refused a client: %.*s".as_ptr(), cause.len() as i32, cause.as_ptr()) }
}

pub fn log_missing_certificate() {
    log_refusal(&format!("it showed no certificate, or had none with a key of {KEYS}"));
}

fn explain(error: &webpki::Error) -> String {
    use webpki::Error::*;
    let cause = match error {
        UnsupportedCertVersion => {
            "is of X.509 version 1, and only version 3 is supported. Issue it again with an \
             extension, such as extendedKeyUsage=clientAuth"
        }
        CaUsedAsEndEntity => "is an authority's. Issue it again with basicConstraints=CA:FALSE",
        CertExpired { .. } => "has expired, or its issuer's has",
        CertNotValidYet { .. } => "is not valid yet, or its issuer's is not",
        UnknownIssuer => "is not from an authority in `client_ca`, or lacks an intermediate",
        RequiredEkuNotFoundContext(_) => "has an extendedKeyUsage without clientAuth",
        UnsupportedCriticalExtension => "has a critical extension that is not supported",
        InvalidSignatureForPublicKey
        | UnsupportedSignatureAlgorithmContext(_)
        | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            return format!(
                "its certificate has a wrong signature, or one that is not by {KEYS} with SHA-2"
            );
        }
        other => return format!("its certificate is not valid: {other}"),
    };
    format!("its certificate {cause}")
}

fn log_bad_signature(_: &Error) {
    log_refusal(&format!("its signature is wrong, or its key is not {KEYS}"));
}

/// Wraps rustls's verifier, which alone decides. This adds only the log lines.
#[derive(Debug)]
pub struct Verifier {
    inner: Arc<dyn ClientCertVerifier>,
    roots: Arc<RootCertStore>,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    /// Returns None if none of `authorities` can be used.
    pub fn new(
        authorities: Vec<CertificateDer>,
        is_optional: bool,
        provider: Arc<CryptoProvider>,
    ) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        let roots = Arc::new(roots);
        let builder = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let builder = if is_optional { builder.allow_unauthenticated() } else { builder };
        Some(Self { inner: builder.build().ok()?, roots, provider })
    }

    /// Verifies a refused certificate again with webpki, to learn the cause. Without std, rustls
    /// drops the cause of most refusals.
    fn cause(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<(), webpki::Error> {
        let (algorithms, usage) =
            (self.provider.signature_verification_algorithms.all, webpki::KeyUsage::client_auth());
        webpki::EndEntityCert::try_from(certificate)?
            .verify_for_usage(algorithms, &self.roots.roots, intermediates, now, usage, None, None)
            .map(drop)
    }
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        self.inner.client_auth_mandatory()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.inner.root_hint_subjects()
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.inner.verify_client_cert(certificate, intermediates, now).inspect_err(|_| {
            if let Err(cause) = self.cause(certificate, intermediates, now) {
                log_refusal(&explain(&cause));
            }
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner
            .verify_tls12_signature(message, certificate, signature)
            .inspect_err(log_bad_signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner
            .verify_tls13_signature(message, certificate, signature)
            .inspect_err(log_bad_signature)
    }
}
