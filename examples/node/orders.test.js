import assert from "node:assert/strict";
import { test } from "node:test";
import pg from "pg";
import { placeOrder } from "./orders.js";

async function events(client, key) {
  const sql = "SELECT topic, payload FROM outbox WHERE key = $1 ORDER BY id";
  return (await client.query(sql, [key])).rows;
}

test("an order writes an event, and a rollback leaves none", async (t) => {
  const client = new pg.Client(process.env.DATABASE_URL);
  await client.connect();
  t.after(() => client.end());
  await client.query("BEGIN");

  await placeOrder(client, "test-order", 42);
  assert.deepEqual(await events(client, "test-order"), [
    { topic: "orders", payload: { total: 42 } },
  ]);

  await client.query("ROLLBACK");
  assert.deepEqual(await events(client, "test-order"), []);
});
