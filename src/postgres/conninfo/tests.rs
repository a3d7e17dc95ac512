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
        ("postgres://u:pa?Secret=x@h/d", "u|pa?Secret=x|h:5432|d"),
        ("postgres://u:pa?user=x@h", "u|pa?user=x|h:5432|u"),
        ("postgres://u:12?user=x@h/d", "u|12?user=x|h:5432|d"),
        ("postgres://u:p?S=x@h:1?user=me@corp", "me@corp|p?S=x|h:1|me@corp"),
        ("postgres://h:1?user=me@corp&sslrootcert=/a", "me@corp||h:1|me@corp"),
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
        "postgres://u:1/x?hunter2=y@h/d",
        "host= password=hunter2",
        "user=u host=h;password=hunter2",
        "dbname=postgres://u:hunter2@h/d",
        "postgres://h/d&password=hunter2",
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
    let error = parse("postgres://u:1/x?Secret=y@h/d", &[]).unwrap_err().to_string();
    assert!(!error.contains("Secret"), "{error}");
    assert!(parse("sslmod=require", &[]).unwrap_err().cause.contains("\"sslmod\""));
}

#[test]
fn another_drivers_string_gets_one_message_with_the_string_for_psql() {
    for (text, corrected) in [
        ("postgresql://u:hunter2@h:1/d?schema=public&connection_limit=5", "u@h:1/d"),
        ("postgresql://u@h/d?schema=My App", "u@h/d?options=-csearch_path%3D%22My%5C%20App%22"),
        ("postgres://h/d?sslcert=/ca&sslaccept=strict", "h/d?sslrootcert=/ca&sslmode=verify-full"),
        ("postgres://h/d?sslaccept=strict", "h/d?sslmode=verify-full&sslrootcert=system"),
        ("postgresql+psycopg://u%40x:hunter2@[::1],b:2/d", "u%40x@[::1],b:2/d"),
        ("postgresql+asyncpg://u:hunter2@h/d?ssl=verify-ca", "u@h/d?sslmode=verify-ca"),
        ("ecto://u:hunter2@h/d?pool_size=9&ssl=true", "u@h/d?sslmode=require"),
        ("jdbc:postgresql://h/d?user=u&password=hunter2&ssl=true", "u@h/d?sslmode=verify-full"),
        (
            "jdbc:postgresql://h/d?currentSchema=a,b&ApplicationName=x",
            "h/d?options=-csearch_path%3Da,b&application_name=x",
        ),
        ("r2dbc:postgresql://u:hunter2@h/d?sslMode=VERIFY_CA", "u@h/d?sslmode=verify-ca"),
        (
            "Host=h;Port=1;Username=u;Password=\"a;hunter2\";Database=d;SSL Mode=Require;",
            "u@h:1/d?sslmode=require",
        ),
        ("host=h user=u password=hunter2 dbname=d TimeZone=Asia/Shanghai", "u@h/d"),
    ] {
        let error = parse(text, &[]).unwrap_err().to_string();
        let url = format!("postgresql://{corrected}");
        assert!(error.trim_end_matches('\'').ends_with(&url), "{text}: {error}");
        assert!(!error.contains("hunter2"), "{text}: {error}");
        parse(&url, &[("PGUSER", "u")]).unwrap();
    }
}

#[test]
fn a_demand_that_walpost_cannot_meet_is_refused_by_name() {
    for (variable, value) in
        [("PGGSSENCMODE", "require"), ("PGSSLCERTMODE", "require"), ("PGMINPROTOCOLVERSION", "3.2")]
    {
        assert!(parse("user=u", &[(variable, value)]).unwrap_err().to_string().contains(variable));
    }
    for key in keywords::LACKING {
        let error = parse(&format!("password=x {key}=hunter2"), &[]).unwrap_err().to_string();
        assert!(error.contains(key) && !error.contains("hunter2"), "{error}");
    }
    let info = parse("user=u sslmode=''", &[("PGSSLMODE", ""), ("PGREQUIRESSL", "1")]).unwrap();
    assert_eq!(info.tls.mode, SslMode::Require);
}

#[test]
fn the_password_file_gives_its_first_matching_line() {
    let text = "#h:1:d:u:comment\r\n\r\nh:1:d:u\r\nh:2:*:u:other\r\n\\:\\:1:*:*:u:six\r\n*:1:d:u:a\\:b\\\\ \r\n*:*:*:*:last";
    let find = |host, port| files::find_password(text, [host, port, "d", "u"]).unwrap();
    assert_eq!(find("h", "1"), "a:b\\ ");
    assert_eq!(find("::1", "1"), "six");
    assert_eq!(find("h", "3"), "last");
}

/// A password of these pieces, and of the punctuation that psql takes unescaped in a URL.
fn made_of(pieces: &[&'static str]) -> impl Strategy<Value = String> + use<> {
    let pieces = [pieces, &[":", "?", "&", "=", ",", ";", "#", "[", "]", "'"]].concat();
    prop::collection::vec(prop::sample::select(pieces), 1..8).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded(5_000))]

    #[test]
    fn no_connection_string_panics(text in "(postgres://)?(host|port|[:@/?&=,%\\[\\]'\\\\ é0a]){0,14}") {
        let _ = parse(&text, &[("PGUSER", "u")]);
    }

    /// The password is pasted in with no quotes or escapes. Each of its words has a Q or a 9.
    #[test]
    fn no_part_of_a_password_is_printed(
        password in made_of(&["Qx", "QxSecret=", "9", "9/", "/", "%", "@", "\"", "\\", " "]),
        form in prop::sample::select(vec![
            "postgres://u:{}@h/d",
            "postgres://u:{}@h:1",
            "postgres://u:{}@h/d?sslmod=require",
            "postgres://u:{}@h/d?schema=app&connection_limit=5",
            "postgres://h/d?user=u&password={}",
            "postgres://h?password={}&user=u",
            "postgres://u@h/d?sslpassword={}&sslmode=require",
            "postgresql+psycopg://u:{}@h/d",
            "jdbc:postgresql://h/d?user=u&password={}&ssl=true",
            "mysql://u:{}@h/d",
            "u:{}@h/d",
            "host=h password={} user=u",
            "password='{}' host=h user=u",
            "Host=h;Password={};Username=u",
        ]),
    ) {
        let text = form.replace("{}", &password);
        let printed = match parse(&text, &[("PGUSER", "u")]) {
            Ok(info) => format!("{:?} {} {} {:?}", info.hosts, info.user, info.database, redact::without_password(&text)),
            Err(error) => error.to_string(),
        };
        prop_assert!(!printed.contains("Qx") && !printed.contains('9'), "{text}: {printed}");
    }

    #[test]
    fn a_password_that_psql_takes_unescaped_is_read_as_in_psql(password in made_of(&["user", "Qx", "9"])) {
        let text = format!("postgres://u:{password}@h/d");
        prop_assert_eq!(summary(&text, &[]), format!("u|{password}|h:5432|d"));
    }
}
