//! `walpost doctor --sample`.

use harness::*;
use serde_json::json;

#[test]
fn a_sample_shows_the_records_of_the_newest_rows_and_sends_nothing() {
    let outbox = Outbox::bare();
    outbox.sql(r#"CREATE TABLE outbox ("offset" serial, uuid text, payload json)"#);
    let insert = |n: u32, payload: &str| {
        outbox.sql(&format!(
            "INSERT INTO outbox (uuid, payload) VALUES ('row{n}', json_build_object('destination_topic', $topic, 'uuid', 'm{n}',
             'payload', '{payload}', 'metadata', json_build_object('k', E'key\\x1b{n}')))"
        ));
    };
    (1..=3).for_each(|n| insert(n, "aGk="));
    let flags = ["--layout", "watermill", "--key-header", "k"];
    let alone = |more: &[&str]| {
        Walpost::new(&["doctor", "--database-url", &outbox.db.url]).args(&flags).args(more).finish()
    };
    let text = alone(&["--sample", "1"]).succeeds().stdout.clone();
    let lines: Vec<_> =
        text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    let topic = format!("topic {}", outbox.topic);
    assert_eq!(
        lines,
        [
            &topic,
            "key key\\u{1b}3",
            "header k: key\\u{1b}3",
            "header _watermill_message_uuid: m3",
            "payload hi"
        ]
    );
    let sample =
        outbox.command("doctor", &flags).args(&["--sample", "2", "--json"]).finish().json();
    assert_eq!((outbox.records().len(), outbox.db.slots().len()), (0, 0));

    outbox.command("init", &flags).args(&["--backfill", "uuid > 'row1'"]).finish().succeeds();
    let mut sent: Vec<_> = outbox
        .records()
        .iter()
        .map(|r| json!([r.header("_watermill_message_uuid"), r.partition]))
        .collect();
    sent.sort_by_key(ToString::to_string);
    assert_eq!(sent, [0, 1].map(|n| json!([sample[n]["event_id"], sample[n]["partition"]])));
    let findings = outbox.command("doctor", &flags).finish();
    assert!(
        findings.stdout.contains(&format!("topic {:?} has min.insync", outbox.topic)),
        "{}",
        findings.stdout
    );

    insert(4, "secret!");
    let poison = alone(&["--sample", "2", "--json"]);
    let shown = poison.exits(1, &["1 row would be poison"]).report();
    assert_eq!(
        [&shown[1]["event_id"], &shown[1]["poison"]],
        ["m4", "the payload in its envelope is not in base64"]
    );
    alone(&["--sample", "1", "--header", "a=typo"])
        .exits(1, &["no column \"typo\"", "Its columns are: offset, uuid, payload."]);
}
