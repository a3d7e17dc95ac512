//! Each example that writes an event passes its own unit test, and its event reaches Kafka.

use std::process::Command;
use std::sync::Once;

use harness::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{commands_under, shell};

const MIGRATE_WITH_PSQL: &str = "psql -X -v ON_ERROR_STOP=1 -f ../orders.sql -f ../outbox.sql";

/// A copy of an example, so that its tools write nothing into the checkout.
struct Example {
    copy: TempDir,
    name: &'static str,
}

impl Example {
    fn copy(name: &'static str) -> Self {
        let copy = tempfile::tempdir().unwrap();
        let parts = [name, "orders.sql", "outbox.sql"];
        let mut cp = Command::new("cp");
        succeeds(cp.current_dir(in_repository("examples")).arg("-R").args(parts).arg(copy.path()));
        Self { copy, name }
    }

    /// Runs commands in the example's folder, as a role of the database `shop`.
    #[track_caller]
    fn run(&self, script: &str, postgres: &Postgres, role: &str) -> String {
        let port = postgres.port.to_string();
        succeeds(
            shell(script)
                .current_dir(self.copy.path().join(self.name))
                .envs([("PGHOST", "127.0.0.1"), ("PGPORT", &port)])
                .envs([("PGUSER", role), ("PGDATABASE", "shop")])
                .env("DATABASE_URL", postgres.url(role, "shop"))
                .env("JDBC_URL", format!("jdbc:postgresql://127.0.0.1:{port}/shop?user={role}")),
        )
    }

    /// Runs the unit test on a Postgres that has no logical WAL, and has never seen walpost.
    #[track_caller]
    fn passes_its_test(&self, script: &str, says: &str) {
        let output = self.run(script, &server("wal_level = replica"), "owner");
        assert!(output.contains(says), "{says:?} is not in:\n{output}");
    }

    /// Deploys as the page says, has the application's role place the order `$ID`, and expects its
    /// event in Kafka.
    fn delivers(&self, migrate: &str, place_order: &str) -> Postgres {
        static TOPIC: Once = Once::new();
        let (postgres, kafka) = (server(""), Kafka::shared());
        TOPIC.call_once(|| kafka.create_topic_named("orders", 3, &[]));
        self.run(migrate, &postgres, "owner");
        postgres.connect("shop").execute("ALTER ROLE owner REPLICATION");
        self.run(commands_under("Deploy"), &postgres, "owner");
        postgres.connect("shop").execute("GRANT INSERT ON orders TO app");

        self.run(&format!("ID={}; {place_order}", self.name), &postgres, "app");
        let run = format!("timeout 90 walpost run --until-caught-up --brokers {}", kafka.brokers());
        self.run(&run, &postgres, "relay");
        let records = kafka.reader("orders").all();
        let own = records.iter().filter(|record| record.key == Some(self.name.into()));
        let payloads: Vec<Value> = own.map(|record| record.text().parse().unwrap()).collect();
        assert_eq!(payloads, [json!({"total": 42})]);
        postgres
    }
}

fn server(settings: &str) -> Postgres {
    let postgres = Postgres::start(settings);
    let admin = postgres.connect("postgres");
    admin.execute("CREATE ROLE owner LOGIN CREATEDB; CREATE ROLE app LOGIN");
    admin.execute("CREATE ROLE relay LOGIN REPLICATION");
    admin.execute("CREATE DATABASE shop OWNER owner");
    postgres
}

#[test]
fn django_writes_an_event_and_tests_it_beside_a_development_database() {
    let example = Example::copy("django");
    let test = "./manage.py makemigrations --check; ./manage.py test";
    example.passes_its_test(test, "Ran 2 tests");
    let development = example.delivers(
        "./manage.py migrate",
        r#"./manage.py shell -c "from shop.orders import place_order; place_order('$ID', 42)""#,
    );
    assert!(example.run(test, &development, "owner").contains("Ran 2 tests"));
    assert_eq!(development.connect("shop").slots(), ["walpost"]);
}

#[test]
fn go_writes_an_event() {
    let example = Example::copy("go");
    example.passes_its_test(&format!("{MIGRATE_WITH_PSQL}; go test -v"), "--- PASS");
    example.delivers(MIGRATE_WITH_PSQL, "go run . $ID");
}

#[test]
fn java_writes_an_event() {
    let example = Example::copy("java");
    example.passes_its_test(&format!("{MIGRATE_WITH_PSQL}; mvn -B test"), "Tests run: 1,");
    let jars = installed("WALPOST_TEST_JAVA_JARS");
    let place_order = format!("java -cp 'target/classes:{}/*' shop.Orders $ID", jars.display());
    example.delivers(MIGRATE_WITH_PSQL, &place_order);
}

#[test]
fn node_writes_an_event() {
    let example = Example::copy("node");
    let packages = installed("WALPOST_TEST_NODE").join("node_modules");
    let install = format!("rm -rf node_modules; ln -s '{}' .", packages.display());
    example.passes_its_test(&format!("{install}; {MIGRATE_WITH_PSQL}; npm test"), "pass 1");
    example.delivers(MIGRATE_WITH_PSQL, "node main.js $ID");
}
