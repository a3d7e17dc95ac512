//! Many tables in one pipeline, beside one table with the same events.

use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::*;

use crate::memory;
use crate::rounds::{ROUNDS, median};
use crate::table::{Row, Table};

const EVENTS: u32 = 1_000_000;
const EVENTS_IN_A_TRANSACTION: u32 = 10;
const IDLE_FOR: Duration = Duration::from_secs(20);
const TICKS_A_SECOND: f64 = 100.0;

/// A backlog in this many tables, with a slot for each round.
struct Tenants<'k> {
    outbox: Outbox<'k>,
    tables: &'static str,
    seconds: Vec<f64>,
    megabytes: f64,
}

struct Idle {
    connections: String,
    /// What those connections cost Postgres, in percent of a core.
    load: f64,
}

pub fn measure(table: &mut Table) {
    let kafka = Kafka::start(1, "");
    let mut all = [1, 100, 1_000].map(|count| Tenants::with_backlog(&kafka, count));
    for round in 0..ROUNDS {
        all.iter_mut().for_each(|tenants| tenants.drain(round));
    }
    let [one, usual, tenfold] =
        all.map(|tenants| (tenants.rate(), tenants.megabytes, tenants.idle()));
    let describe = |(rate, megabytes, Idle { connections, load }): &(f64, f64, Idle)| {
        format!(
            "{:.0}% of the rate, {megabytes:.0} MB, {connections} connections, {load:.1}% of a core",
            100.0 * rate / one.0
        )
    };
    table.add(Row {
        work: &format!("100 and 1,000 tables, beside one table ({:.0} events a second; {})", one.0, describe(&one)),
        results: [describe(&usual), describe(&tenfold)],
        goal: "80% of one table's rate, under 64 MB, no more connections, checks that cost Postgres under 5% of a core",
        is_met: [usual, tenfold].iter().all(|(rate, megabytes, idle)| {
            *rate >= 0.8 * one.0 && *megabytes < 64.0 && idle.connections == one.2.connections && idle.load < 5.0
        }),
    });
}

impl<'k> Tenants<'k> {
    fn with_backlog(kafka: &'k Kafka, count: u32) -> Self {
        let outbox = Outbox::bare_on(Postgres::start("autovacuum = off"), kafka);
        let tables = if count == 1 { "tenant_0.outbox" } else { "tenant_*.outbox" };
        for tenant in 0..count {
            let table = format!("tenant_{tenant}.outbox");
            let create =
                Walpost::new(&["init", "--print-sql=table", "--table", &table]).finish().stdout;
            outbox.sql(&format!("CREATE SCHEMA tenant_{tenant}; {create}"));
        }
        for round in 0..ROUNDS {
            outbox.init(&["--table", tables, "--slot", &format!("round_{round}")]).succeeds();
        }
        outbox.sql(&format!(
            "DO $$ BEGIN FOR n IN 1..{} LOOP
                 EXECUTE format('INSERT INTO tenant_%s.outbox (topic, key, payload)
                                 SELECT $1, $2, to_json(repeat(''x'', 200)) FROM generate_series(1, {EVENTS_IN_A_TRANSACTION})', n % {count})
                 USING $topic, n::text;
                 COMMIT;
             END LOOP; END $$",
            EVENTS / EVENTS_IN_A_TRANSACTION
        ));
        outbox.sql("ANALYZE; CHECKPOINT");
        Self { outbox, tables, seconds: Vec::new(), megabytes: 0.0 }
    }

    /// The time includes the start of the process.
    fn drain(&mut self, round: usize) {
        let (slot, began) = (format!("round_{round}"), Instant::now());
        let mut walpost = self
            .outbox
            .run(&["--table", self.tables, "--slot", &slot, "--until-caught-up"])
            .spawn();
        while walpost.is_running() {
            let megabytes =
                memory::megabytes(walpost.peak_memory_while_running().unwrap_or_default());
            self.megabytes = self.megabytes.max(megabytes);
            sleep(Duration::from_millis(10));
        }
        self.seconds.push(began.elapsed().as_secs_f64());
        walpost.wait().succeeds();
    }

    /// Events a second in the median round.
    fn rate(&self) -> f64 {
        f64::from(EVENTS) / median(&self.seconds)
    }

    fn idle(&self) -> Idle {
        let mut arrived = 0;
        self.outbox.reader().for_each(|_| arrived += 1);
        assert_eq!(arrived, EVENTS as usize * ROUNDS);
        let leader = self.outbox.listening(&["--table", self.tables, "--slot", "round_0"]);
        leader.wait_for("maintenance_runs_total done", |rounds| rounds > 0.0);
        leader.wait_for("slot_lag_bytes round_0", |_| true);
        let backends = "FROM pg_stat_activity WHERE application_name LIKE 'walpost%'";
        sleep(Duration::from_secs(2));
        let pids = self.outbox.db.column(&format!("SELECT pid {backends}"));
        let ticks = || pids.iter().map(|pid| cpu_ticks(pid)).sum::<f64>();
        let before = ticks();
        sleep(IDLE_FOR);
        let load = 100.0 * (ticks() - before) / TICKS_A_SECOND / IDLE_FOR.as_secs_f64();
        Idle { connections: self.outbox.db.value(&format!("SELECT count(*) {backends}")), load }
    }
}

/// The user and system time of a process.
fn cpu_ticks(pid: &str) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<f64>().unwrap()).sum()
}
