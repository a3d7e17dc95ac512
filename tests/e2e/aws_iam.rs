//! IAM tokens for RDS and MSK, and the chain of credentials. Every AWS endpoint is a mock on loopback.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use harness::*;
use serde_json::json;

const LATER: &str = "2999-01-01T00:00:00Z";

struct Account {
    outbox: Outbox<'static>,
    rds: MockRds,
    aws: MockHttpServer,
}

/// Answers as STS, the container endpoint and instance metadata do. Each names itself in its key.
fn answer_as_aws(request: &str) -> (u16, String) {
    let as_json = |key| json!({"Code": "Success", "AccessKeyId": key, "SecretAccessKey": "hunter2", "Token": "hunter2-session", "Expiration": LATER});
    let as_xml = |action: &str, key: &str| {
        format!(
            "<{action}Response><{action}Result><Credentials><AccessKeyId>{key}</AccessKeyId>\
             <SecretAccessKey>hunter2</SecretAccessKey><SessionToken>hunter2-session</SessionToken>\
             <Expiration>{LATER}</Expiration></Credentials></{action}Result></{action}Response>"
        )
    };
    let has = |text| request.contains(text);
    let body = match request.split(' ').nth(1).unwrap() {
        "/latest/api/token" => "hunter2-metadata".into(),
        "/latest/meta-data/placement/region" => "eu-north-1".into(),
        "/latest/meta-data/iam/security-credentials/" => "relay".into(),
        "/latest/meta-data/iam/security-credentials/relay" if has("hunter2-metadata") => {
            as_json("INSTANCE").to_string()
        }
        "/container" if has("authorization: hunter2-pod") => as_json("CONTAINER").to_string(),
        "/" if has("WebIdentityToken=hunter2-web") => as_xml("AssumeRoleWithWebIdentity", "WEB"),
        "/" if has("Action=AssumeRole&") && has("Credential=PROFILE/") => {
            as_xml("AssumeRole", "ASSUMED")
        }
        _ => {
            let error =
                "<Error><Code>AccessDenied</Code><Message>Not for this role</Message></Error>";
            return (403, format!("<ErrorResponse>{error}</ErrorResponse>"));
        }
    };
    (200, body)
}

impl Account {
    fn new(settings: &str) -> Self {
        let outbox = Outbox::plain_on(Postgres::start(settings), Kafka::shared());
        Self {
            rds: MockRds::before(&outbox.postgres),
            aws: MockHttpServer::start(None, answer_as_aws),
            outbox,
        }
    }

    /// Every endpoint that the chain can ask is the mock, and so is the proxy for any other.
    fn walpost(&self, command: &[&str], variables: &[(&str, &str)]) -> Walpost {
        let endpoints = [
            "AWS_ENDPOINT_URL",
            "AWS_ENDPOINT_URL_STS",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT",
            "HTTPS_PROXY",
        ];
        let endpoints = endpoints.map(|name| (name, &*self.aws.url));
        Walpost::new(command)
            .args(&["--log-level", "trace"])
            .env("AWS_REGION", "eu-west-1")
            .envs(&endpoints)
            .envs(variables)
    }

    fn on_rds(&self, command: &[&str], variables: &[(&str, &str)]) -> Walpost {
        let flags = ["--database-url", &self.rds.url("postgres"), "--database-auth", "aws-iam"];
        self.walpost(command, variables)
            .args(&flags)
            .args(&["--brokers", &self.outbox.kafka.brokers()])
    }
}

const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "VARIABLES"), ("AWS_SECRET_ACCESS_KEY", "hunter2")];
const ROLE: &str = "arn:aws:iam::123456789012:role/relay";

#[track_caller]
fn assert_no_secret(exit: &Exit) {
    let output = format!("{exit:?}");
    assert!(!output.contains("hunter2") && !output.contains("X-Amz-Signature"), "{output}");
}

#[test]
fn each_link_of_the_chain_gives_its_credentials_and_none_is_shown() {
    let (account, files) = (Account::new(""), SecretFiles::new());
    let profiles = format!(
        "[default]\r\naws_access_key_id = PROFILE\r\naws_secret_access_key = hunter2\r\n\
         [profile other]\nrole_arn = {ROLE}\nsource_profile = default\n"
    );
    let profiles = ("AWS_CONFIG_FILE", &*files.write("config", profiles));
    let web = [
        ("AWS_ROLE_ARN", ROLE),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", &files.write("web", "hunter2-web")),
    ];
    let container = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*format!("{}/container", account.aws.url)),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &files.write("pod", "hunter2-pod")),
    ];
    for (variables, key) in [
        (&KEYS[..], "VARIABLES"),
        (&[profiles], "PROFILE"),
        (&[profiles, ("AWS_PROFILE", "other")], "ASSUMED"),
        (&web, "WEB"),
        (&container, "CONTAINER"),
        (&[("AWS_EC2_METADATA_DISABLED", "false")], "INSTANCE"),
    ] {
        assert_no_secret(account.on_rds(&["status", "--no-age"], variables).finish().succeeds());
        let token = account.rds.take_passwords().pop().unwrap();
        let start = format!("127.0.0.1:{}/?Action=connect&DBUser=postgres&", account.rds.port);
        assert!(
            token.starts_with(&start) && token.contains(&format!("Credential={key}%2F")),
            "{token}"
        );
        assert_eq!(
            token.contains("Security-Token=hunter2-session"),
            !["VARIABLES", "PROFILE"].contains(&key)
        );
    }

    let run = || account.on_rds(&["run", "--until-caught-up"], &web);
    files.write("web", "hunter2-stale");
    assert_no_secret(
        run().finish().exits(4, &["AWS credentials are refused", "Not for this role"]),
    );
    files.write("web", "hunter2-web");
    account.aws.answer_with(|_| (503, String::new()));
    account.outbox.insert(1..=10, 2);
    let mut waiting = run().spawn();
    waiting.wait_for_log("cannot get AWS credentials");
    account.aws.answer_with(answer_as_aws);
    assert_no_secret(waiting.wait().exits(0, &["waiting_for=\"postgres\""]));
    account.outbox.assert_delivered(AT_LEAST_ONCE, 10);
    account.on_rds(&["status"], &[]).finish().exits(5, &["there are none in the variables"]);
}

#[test]
fn an_rds_token_is_sent_only_over_tls() {
    let account = Account::new("");
    account.outbox.postgres.require_password();
    let status = |url: &str| {
        account
            .walpost(&["status", "--database-url", url, "--database-auth", "aws-iam"], &KEYS)
            .finish()
    };
    status(&account.outbox.db.url).exits(5, &["it offers no TLS"]);
    for mode in ["disable", "allow"] {
        status(&format!("{}?sslmode={mode}", account.rds.url("postgres")))
            .exits(2, &["require or stricter"]);
    }
    status(&format!("host={}", account.outbox.postgres.server.dir.display()))
        .exits(2, &["Unix socket"]);
    assert!(account.rds.take_passwords().is_empty());
}

#[test]
fn a_token_that_works_for_all_but_replication_leads_to_the_setting() {
    let account = Account::new("rds.logical_replication = on\nrds.iam_auth_for_replication = off");
    account.rds.refuse_replication();
    let advice = "set rds.iam_auth_for_replication to 1";
    assert_no_secret(account.on_rds(&["run"], &KEYS).finish().exits(4, &[advice]));
    let doctor = account.on_rds(&["doctor"], &KEYS).finish();
    assert!(
        doctor.exits(1, &[]).stdout.contains("rds.iam_auth_for_replication is off"),
        "{doctor:?}"
    );
}

#[test]
fn an_msk_token_reaches_the_broker_from_the_flag_and_from_javas_settings() {
    let (account, files) = (Account::new(""), SecretFiles::new());
    let broker = account.outbox.kafka.reauthenticating_brokers();
    let profile = files.write(
        "config",
        "[profile shop]\naws_access_key_id = PROFILE\naws_secret_access_key = hunter2",
    );
    let java = format!(
        "sasl.mechanism=AWS_MSK_IAM\n\
         sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required awsProfileName=\"shop\" awsRoleArn=\"{ROLE}\";\n\
         sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler"
    );
    for (flags, variables, key) in [
        (["--kafka-auth", "aws-iam"], &KEYS[..], "VARIABLES"),
        (
            ["--kafka-config", &files.write("java", java)],
            &[("AWS_CONFIG_FILE", &*profile)],
            "ASSUMED",
        ),
    ] {
        let proxy = Proxy::recording(&broker);
        let brokers = format!("SASL_PLAINTEXT://127.0.0.1:{}", proxy.port);
        let run = [
            "run",
            "--database-url",
            &account.outbox.db.url,
            "--brokers",
            &brokers,
            "-X",
            "debug=all",
        ];
        // Only MSK takes such a token.
        let refused = account.walpost(&run, variables).args(&flags).finish();
        let token = proxy.bearer_token();
        assert!(!refused.exits(4, &["cannot log in to Kafka"]).stderr.contains(&token[..40]));
        let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
        let start = "https://kafka.eu-west-1.amazonaws.com/?Action=kafka-cluster%3AConnect&";
        assert!(url.starts_with(start) && url.contains(&format!("Credential={key}%2F")), "{url}");
    }
}
