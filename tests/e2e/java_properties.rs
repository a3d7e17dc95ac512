//! The `client.properties` of Kafka's Java client as `--kafka-config`, with stores that keytool and
//! openssl make.

use std::fs;
use std::process::Command;

use harness::*;

const STORE_PASSWORD: &str = "store-hunter2";

/// A directory of stores, with the brokers' authority and a client's certificate from it.
struct Stores(Authority);

impl Stores {
    fn new() -> Self {
        let authority = Kafka::shared().authority();
        authority.issue("client", "admin", "", "ec", "sha256");
        Self(authority)
    }

    /// Makes a trust store of one certificate, and gives the settings that name it.
    fn trusting(&self, certificate: &str, name: &str, flags: &[&str]) -> String {
        let (path, mut keytool) = (self.0.path(name), Command::new("keytool"));
        keytool.args([
            "-J-XX:TieredStopAtLevel=1",
            "-importcert",
            "-noprompt",
            "-file",
            certificate,
        ]);
        succeeds(keytool.args(["-keystore", &path, "-storepass", STORE_PASSWORD]).args(flags));
        format!("ssl.truststore.location={path}\nssl.truststore.password={STORE_PASSWORD}\n")
    }

    /// Makes a PKCS#12 store of the client's key, and gives the settings that name it.
    fn with_the_key(&self, name: &str, flags: &str) -> String {
        self.0.openssl(&format!(
            "pkcs12 -export -inkey client.key -in client.crt -certfile root.crt \
             -passout pass:{STORE_PASSWORD} -out {name} {flags}"
        ));
        let path = self.0.path(name);
        format!("ssl.keystore.location={path}\nssl.keystore.password={STORE_PASSWORD}\n")
    }

    /// The file's text as one value, whose lines end with backslashes.
    fn inline(&self, name: &str) -> String {
        String::from_utf8(self.0.read(name)).unwrap().trim().replace('\n', " \\\n  ")
    }

    fn properties(&self, text: &str) -> String {
        let path = self.0.path(&unique("client"));
        fs::write(&path, text).unwrap();
        path
    }
}

/// Inserts an event and catches up, and checks that librdkafka's debug log has no secret.
#[track_caller]
fn deliver(outbox: &Outbox, broker: &str, properties: &str) -> Exit {
    outbox.sql("INSERT INTO outbox (topic, payload) VALUES ($topic, '1')");
    let exit = Walpost::new(&["run", "--until-caught-up", "--database-url", &outbox.db.url])
        .args(&["--brokers", broker, "--kafka-config", properties])
        .args(&["--log-level", "debug", "-X", "debug=conf,security"])
        .finish();
    assert!(!exit.stderr.contains("hunter2") && !exit.stderr.contains("PRIVATE KEY"), "{exit:?}");
    exit
}

fn scram_login() -> String {
    format!(
        "security.protocol: SASL_SSL\r\nsasl.mechanism SCRAM-SHA-512\r\n\
         sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n\
         \x20 username='relay' \\\r\n  password='{PASSWORD}';\r\n"
    )
}

#[test]
fn javas_files_log_in_with_each_kind_of_trust_store() {
    let (outbox, stores) = (Outbox::new(), Stores::new());
    let (broker, root) = (outbox.kafka.secure_broker(), outbox.kafka.root_certificate());
    let admin = fs::read_to_string(outbox.kafka.admin_properties()).unwrap();
    let confluents = "\nsession.timeout.ms=45000\nacks=all\nbasic.auth.user.info=key:hunter2\n\
                      max.request.size=1000000\nbuffer.memory=33554432";
    deliver(&outbox, &broker, &stores.properties(&(admin + confluents)))
        .exits(0, &["have no effect", "session.timeout.ms", "basic.auth.user.info"]);

    // keytool writes PKCS#12 whatever the file is called. Before Java 12 it encrypted with RC2.
    outbox.kafka.allow("relay", "Write", &outbox.topic);
    for trust in [
        stores.trusting(&root, "new.jks", &[]) + "ssl.truststore.type=JKS",
        stores.trusting(&root, "old.p12", &["-J-Dkeystore.pkcs12.legacy"]),
        format!("ssl.truststore.certificates={}", stores.inline("root.crt")),
    ] {
        deliver(&outbox, &broker, &stores.properties(&(scram_login() + &trust))).succeeds();
    }

    let other = Authority::new();
    let stranger = format!("ssl.truststore.location={}", other.path("root.crt"));
    deliver(&outbox, &broker, &stores.properties(&(scram_login() + &stranger)))
        .exits(4, &["cannot log in to Kafka", "certificate"]);
    assert_eq!(outbox.values().len(), 4);
}

#[test]
fn a_jks_store_is_refused_with_the_command_that_converts_it() {
    let (outbox, stores) = (Outbox::new(), Stores::new());
    let (broker, root) = (outbox.kafka.secure_broker(), outbox.kafka.root_certificate());
    let trust = stores.trusting(&root, "the trust.jks", &["-storetype", "JKS"]);
    let text = scram_login().replace("SCRAM-SHA-512", "PLAIN").replace("relay", "admin") + &trust;
    let refused = deliver(&outbox, &broker, &stores.properties(&text));
    refused.exits(2, &["the trust.jks is a JKS", "line 6", "the trust.jks.p12"]);
    refused.advice().env("STORE_PASSWORD", STORE_PASSWORD).follow(&outbox.db).succeeds();
    deliver(&outbox, &broker, &stores.properties(&text.replace(".jks", ".jks.p12"))).succeeds();
}

#[test]
fn each_form_of_key_store_logs_in_and_its_faults_are_named() {
    let (outbox, stores) = (Outbox::new(), Stores::new());
    let (broker, root) = (outbox.kafka.certificate_broker(), outbox.kafka.root_certificate());
    let login = format!("security.protocol=SSL\nssl.truststore.location={root}");
    let with = |key_store: &str| stores.properties(&format!("{login}\n{key_store}"));
    stores.0.openssl("pkcs8 -topk8 -in client.key -passout pass:key-hunter2 -out locked.key");
    let both = ["root.crt", "locked.key", "client.crt"].map(|name| stores.0.read(name)).concat();
    fs::write(stores.0.path("both.pem"), both).unwrap();
    let pem =
        format!("ssl.keystore.type=PEM\nssl.keystore.location={}\n", stores.0.path("both.pem"));
    let pkcs12 = stores.with_the_key("new.p12", "");
    let inline = |key, chain| {
        let (key, chain) = (stores.inline(key), stores.inline(chain));
        format!("ssl.keystore.key={key}\nssl.keystore.certificate.chain={chain}")
    };
    for key_store in [
        &pkcs12,
        &stores.with_the_key("old.p12", "-legacy"),
        &format!("{pem}ssl.key.password=key-hunter2"),
        &inline("client.key", "client.crt"),
    ] {
        deliver(&outbox, &broker, &with(key_store)).succeeds();
    }

    assert_eq!(outbox.values().len(), 4);

    for (key_store, says) in [
        (pkcs12.replace("store-", "wrong-"), "correct ssl.keystore.password"),
        (pkcs12.replace("new.p12", "none.p12"), "cannot read"),
        (pem, "correct ssl.key.password"),
        (inline("client.key", "root.crt"), "that key's certificate"),
    ] {
        deliver(&outbox, &broker, &with(&key_store)).exits(2, &[says]);
    }
}

#[test]
fn strimzis_file_gets_a_token_from_an_issuer_that_its_own_store_vouches_for() {
    let (outbox, stores) = (Outbox::new(), Stores::new());
    let issuer = MockHttpServer::start(Some(&stores.0), |_| {
        (200, format!(r#"{{"access_token": "{}"}}"#, unsigned_token("admin", 600)))
    });
    let properties = stores.properties(&format!(
        r#"security.protocol=SASL_PLAINTEXT
           sasl.mechanism=OAUTHBEARER
           sasl.login.callback.handler.class=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler
           sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required \
             oauth.token.endpoint.uri="{}/token" \
             oauth.client.id="relay" oauth.client.secret="hunter2" oauth.scope="kafka" \
             oauth.ssl.truststore.location="{}" oauth.ssl.truststore.type="PEM" ;"#,
        issuer.url,
        stores.0.path("root.crt")
    ));
    deliver(&outbox, &outbox.kafka.reauthenticating_brokers(), &properties).succeeds();
    let request = &issuer.requests()[0];
    // This is relay:hunter2 in base64.
    assert!(
        request.contains("cmVsYXk6aHVudGVyMg==") && request.contains("scope=kafka"),
        "{request}"
    );
}
