//! Three clients of a shop write orders at once, and each event is shown as it arrives.

use std::fmt::Arguments;
use std::io::Write;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};

use super::consumer::Arrival;
use crate::model::error::{Error, Result};
use crate::postgres::{ConnInfo, Connection, connect};

pub(super) const TOPIC: &str = "orders";
const TIMEOUT: Duration = Duration::from_secs(30);

enum ClientAction {
    /// Changes an order and writes its event, opening a transaction if the client has none.
    Write {
        order: i32,
        status: &'static str,
    },
    Commit(&'static str),
    Rollback,
}

const SCRIPT: &[(usize, ClientAction)] = &[
    (0, ClientAction::Write { order: 1, status: "placed" }),
    (0, ClientAction::Commit("")),
    (0, ClientAction::Write { order: 2, status: "placed" }),
    (1, ClientAction::Write { order: 3, status: "placed" }),
    (2, ClientAction::Write { order: 4, status: "placed" }),
    (1, ClientAction::Commit(", overtaking A, who began first")),
    (2, ClientAction::Rollback),
    (1, ClientAction::Write { order: 1, status: "paid" }),
    (1, ClientAction::Write { order: 1, status: "shipped" }),
    (1, ClientAction::Commit(", while A is still open")),
    (0, ClientAction::Commit(" at last: a poller that went by id would have missed this one")),
];

const WRITE_ORDER: &str = "
    INSERT INTO orders VALUES ($1, $2, 1)
    ON CONFLICT (id) DO UPDATE SET status = $2, version = orders.version + 1";

const WRITE_EVENT: &str = "
    INSERT INTO outbox (topic, key, payload, aggregate_version)
    SELECT $2, 'order-' || id, to_json(orders), version FROM orders WHERE id = $1
    RETURNING payload::text";

struct Client {
    name: char,
    db: Connection,
    /// The payloads of its open transaction.
    written: Vec<String>,
}

pub(super) async fn simulate(database: &ConnInfo, mut arrivals: Receiver<Arrival>) -> Result<()> {
    let mut observer = connect(database).await?;
    observer
        .batch_execute("CREATE TABLE orders (id int PRIMARY KEY, status text, version int)")
        .await?;
    let mut clients = Vec::new();
    for name in ['A', 'B', 'C'] {
        clients.push(Client { name, db: connect(database).await?, written: Vec::new() });
    }
    // Without this wait, the first event's latency would include the time that walpost takes to
    // start.
    wait_for_the_slot(&mut observer).await?;
    let mut arrived = 0;
    for (client, action) in SCRIPT {
        let Client { name, db, written } = &mut clients[*client];
        match action {
            ClientAction::Write { order, status } => {
                if written.is_empty() {
                    db.batch_execute("BEGIN").await?;
                }
                db.query(WRITE_ORDER, &[order, status]).await?;
                written.push(db.value(WRITE_EVENT, &[order, &TOPIC]).await?);
                say(format_args!("{name} writes: order {order} is {status}"))?;
            }
            ClientAction::Rollback => {
                db.batch_execute("ROLLBACK").await?;
                written.clear();
                say(format_args!("{name} rolls back: its event never arrives"))?;
            }
            ClientAction::Commit(remark) => {
                say(format_args!("{name} commits{remark}"))?;
                let committed = Instant::now();
                db.batch_execute("COMMIT").await?;
                for payload in written.drain(..) {
                    let Arrival { at, key, position, .. } = expect(&mut arrivals, &payload).await?;
                    let millis = (at - committed).as_secs_f64() * 1e3;
                    let lag = lag(&mut observer).await?;
                    say(format_args!(
                        "    Kafka: {position}  {key}  {payload}\n           {millis:.1} ms after the commit; slot lag {lag} bytes"
                    ))?;
                    arrived += 1;
                }
            }
        }
    }
    wait_for_the_slot(&mut observer).await?;
    say(format_args!(
        "\nAll {arrived} committed events arrived, in commit order. Slot lag: 0 bytes."
    ))
}

async fn expect(arrivals: &mut Receiver<Arrival>, payload: &str) -> Result<Arrival> {
    match timeout(TIMEOUT, arrivals.recv()).await {
        Ok(Some(arrival)) if arrival.payload == payload => Ok(arrival),
        Ok(Some(other)) => {
            Err(Error::transient(format!("{} came in place of {payload}", other.payload)))
        }
        _ => Err(Error::transient(format!("{payload} did not arrive"))),
    }
}

async fn wait_for_the_slot(db: &mut Connection) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    while lag(db).await? > 0 {
        if Instant::now() > deadline {
            return Err(Error::transient("the slot did not catch up"));
        }
        sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

async fn lag(db: &mut Connection) -> Result<i64> {
    let sql =
        "SELECT (pg_current_wal_lsn() - confirmed_flush_lsn)::bigint FROM pg_replication_slots";
    Ok(db.value(sql, &[]).await?)
}

pub(super) fn say(line: Arguments<'_>) -> Result<()> {
    writeln!(std::io::stdout(), "{line}").map_err(|error| Error::transient(error.to_string()))
}
