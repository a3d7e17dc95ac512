use proptest::prelude::*;
use secrecy::ExposeSecret;

use super::*;
use crate::model::property_test::seeded;

fn parse(text: &str, env: &[(&str, &str)]) -> Result<ConnInfo> {
    ConnInfo::parse(text, &|name| env.iter().find(|(n, _)| *n == name).map(|(_, v)| v.to_string()))
}

fn summary(text: &str, env: &[(&str, &str)]) -> String {
    let info = parse(text, env).unwrap();
    let hosts: Vec<_> = info.hosts.iter().map(Host::to_string).collect();
    let password = info.password.as_ref().map_or("", |password| password.expose_secret());
    format!("{}|{password}|{}|{}", info.user, hosts.join(","), info.database)
}

#[test]
fn urls_and_pairs_read_as_in_libpq() {
    for (text, expected) in [
        ("postgres://u:p%40%2F%C3%A9+@h:1/d%20b\r\n", "u|p@/é+|h:1|d b"),
        ("postgresql://u:p@ss?w#:@h/d", "u|p@ss?w#:|h:5432|d"),
        ("postgres://u@[::1]:2,b,c:3", "u||[::1]:2,b:5432,c:3|u"),
        ("postgres://u@%2Frun%2Fpg:7/d", "u||/run/pg:7|d"),
        ("postgres:///d?host=/run/pg&user=me@corp&port=7&", "me@corp||/run/pg:7|d"),
        ("postgres://h?user=me@corp", "me@corp||h:5432|me@corp"),
        ("postgres://u@ignored/d?host=a,b&port=9", "u||a:9,b:9|d"),
        (r"host = h  user=u password='a \'b\\' dbname=x dbname=d\ b", r"u|a 'b\|h:5432|d b"),
        ("host=h user=u password=postgres://x", "u|postgres://x|h:5432|u"),
        ("hostaddr=127.0.0.1 user=u password=''", "u||127.0.0.1:5432|u"),
    ] {
        assert_eq!(summary(text, &[]), expected, "{text}");
    }
}

#[test]
fn the_string_wins_over_the_service_and_that_over_the_environment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        "[a]\r\nport=1\r\n\r\n[b]\r\n# note\r\nhost=s\r\nuser=s\r\n[c]\r\nport=3",
    )
    .unwrap();
    let path = file.path().to_str().unwrap();
    let env = [("PGHOST", "e"), ("PGUSER", "e"), ("PGPORT", "9"), ("PGSERVICEFILE", path)];
    assert_eq!(summary("", &env), "e||e:9|e");
    assert_eq!(summary("shop", &env), "e||e:9|shop");
    assert_eq!(summary("service=b user=u", &env), "u||s:9|u");
    assert!(parse("service=none", &env).unwrap_err().cause.contains("no service \"none\""));
}

#[test]
fn a_mistyped_string_is_refused_without_its_password() {
    for text in [
        "postgres://u:hunter2/x@h/d",
        "postgres://u:12/hunter2@h/d",
        "postgres://u:hunter2%@h/d",
        "postgres://u:hunter2/d",
        "postgres://u:x?hunter2=y@h/d",
        "jdbc:postgresql://h/d?password=hunter2",
        "\"postgres://u:hunter2@h/d\"",
        "u:hunter2@h/d",
        "password=my hunter2 host=h",
        "password=my hunter2=x",
        "password='hunter2",
        "password=hunter2 sslmode=sure",
        "password=hunter2 host=a,b,c port=1,2",
        "password=hunter2 sslrootcert=system sslmode=require",
        "password=hunter2 require_auth=md5,!password",
    ] {
        let error = parse(text, &[]).unwrap_err().to_string();
        assert!(!error.contains("hunter2"), "{text}: {error}");
    }
    assert!(!format!("{:?}", parse("user=u password=hunter2", &[]).unwrap()).contains("hunter2"));
    assert!(parse("sslmod=require", &[]).unwrap_err().cause.contains("\"sslmod\""));
}

#[test]
fn the_password_file_gives_its_first_matching_line() {
    let text = "#h:1:d:u:comment\r\n\r\nh:1:d:u\r\nh:2:*:u:other\r\n\\:\\:1:*:*:u:six\r\n*:1:d:u:a\\:b\\\\ \r\n*:*:*:*:last";
    let find = |host, port| files::find_password(text, [host, port, "d", "u"]).unwrap();
    assert_eq!(find("h", "1"), "a:b\\ ");
    assert_eq!(find("::1", "1"), "six");
    assert_eq!(find("h", "3"), "last");
}

proptest! {
    #![proptest_config(seeded(5_000))]

    #[test]
    fn no_connection_string_panics(text in "(postgres://)?(host|port|[:@/?&=,%\\[\\]'\\\\ é0a]){0,14}") {
        let _ = parse(&text, &[("PGUSER", "u")]);
    }
}
