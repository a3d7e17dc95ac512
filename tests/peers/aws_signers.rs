//! The tokens that walpost sends equal those that AWS's own signers make from the same inputs.

use std::collections::BTreeSet;
use std::process::Command;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use harness::*;

const REGION: &str = "eu-central-1";
const KEYS: [(&str, &str); 3] = [
    ("AWS_ACCESS_KEY_ID", "AKIDEXAMPLE"),
    ("AWS_SECRET_ACCESS_KEY", "not/a+real=key"),
    ("AWS_SESSION_TOKEN", "a/session+token=="),
];

/// What comes before the query, and the query's parameters. Their order means nothing, and neither does the name of
/// the client, which is not signed.
fn parts(token: &str) -> (&str, BTreeSet<&str>) {
    let (address, query) = token.trim().split_once('?').unwrap();
    (address, query.split('&').filter(|it| !it.starts_with("User-Agent=")).collect())
}

/// AWS's token for the time at which `ours` was signed.
fn signed_by_aws(ours: &str, keys: &[(&str, &str)], database: &[&str]) -> String {
    let time = &ours.split_once("X-Amz-Date=").unwrap().1[..16];
    let mut python = Command::new(installed("WALPOST_TEST_AWS_SIGNERS").join("bin/python"));
    python.env_clear().env("AWS_EC2_METADATA_DISABLED", "true").envs(keys.iter().copied());
    succeeds(
        python.arg(in_repository("tests/peers/aws_signers.py")).args([time, REGION]).args(database),
    )
}

fn finish(command: &[&str], keys: &[(&str, &str)]) -> Exit {
    Walpost::new(command).env("AWS_REGION", REGION).envs(keys).finish()
}

#[test]
fn rds_tokens_equal_those_of_botocore() {
    let postgres = Postgres::start("");
    let rds = MockRds::before(&postgres);
    for (keys, user, in_url) in
        [(&KEYS[..2], "relay", "relay"), (&KEYS, "Relay é+&=@x", "Relay%20%C3%A9%2B%26%3D%40x")]
    {
        finish(&["status", "--database-auth", "aws-iam", "--database-url", &rds.url(in_url)], keys);
        let ours = rds.take_passwords().pop().unwrap();
        let theirs = signed_by_aws(&ours, keys, &["127.0.0.1", &rds.port.to_string(), user]);
        assert_eq!(parts(&ours), parts(&theirs));
    }
}

#[test]
fn msk_tokens_equal_those_of_the_msk_signer() {
    let outbox = Outbox::plain();
    let decode = |token: &str| {
        String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token.trim()).unwrap()).unwrap()
    };
    for keys in [&KEYS[..2], &KEYS] {
        let proxy = Proxy::recording(&outbox.kafka.reauthenticating_brokers());
        let brokers = format!("SASL_PLAINTEXT://127.0.0.1:{}", proxy.port);
        finish(
            &[
                "run",
                "--kafka-auth",
                "aws-iam",
                "--database-url",
                &outbox.db.url,
                "--brokers",
                &brokers,
            ],
            keys,
        );
        let ours = decode(&proxy.bearer_token());
        assert_eq!(parts(&ours), parts(&decode(&signed_by_aws(&ours, keys, &[]))));
    }
}
