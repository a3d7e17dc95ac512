//! A certificate authority for one test, made with the openssl program.

use std::fs;
use std::path::Path;
use std::process::Command;

use openssl::ssl::{SslAcceptor, SslFiletype, SslMethod, SslVerifyMode};
use tempfile::TempDir;

use crate::environment::succeeds;

pub struct Authority(TempDir);

impl Authority {
    pub fn new() -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        authority.openssl(
            "req -x509 -nodes -newkey rsa:2048 -subj /CN=authority -keyout root.key -out root.crt",
        );
        authority
    }

    /// The authority whose `root.crt` and `root.key` are in this directory.
    pub(crate) fn copy_of(directory: &Path) -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        for file in ["root.crt", "root.key"] {
            fs::copy(directory.join(file), authority.path(file)).unwrap();
        }
        authority
    }

    /// The server's side of TLS, for a mock at 127.0.0.1.
    pub(crate) fn acceptor(&self, demands_certificate: bool) -> SslAcceptor {
        self.issue("mock", "mock", "IP:127.0.0.1", "ec", "sha256");
        let mut acceptor = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).unwrap();
        acceptor.set_certificate_chain_file(self.path("mock.crt")).unwrap();
        acceptor.set_private_key_file(self.path("mock.key"), SslFiletype::PEM).unwrap();
        if demands_certificate {
            acceptor.set_ca_file(self.path("root.crt")).unwrap();
            acceptor.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
        }
        acceptor.build()
    }

    /// Makes `NAME.crt` and `NAME.key`. `key` is `rsa` or `ec`; `alt_names` may be empty.
    pub fn issue(&self, name: &str, common_name: &str, alt_names: &str, key: &str, digest: &str) {
        let key = if key == "ec" { "ec -pkeyopt ec_paramgen_curve:P-256" } else { "rsa:2048" };
        let alt_names = if alt_names.is_empty() {
            String::new()
        } else {
            format!("-addext subjectAltName={alt_names}")
        };
        self.openssl(&format!(
            "req -x509 -nodes -newkey {key} -{digest} -subj /CN={common_name} {alt_names} \
             -addext basicConstraints=CA:FALSE -CA root.crt -CAkey root.key -keyout {name}.key -out {name}.crt"
        ));
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    pub fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub fn openssl(&self, arguments: &str) {
        succeeds(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.0));
    }
}
