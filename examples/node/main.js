// Places an order and writes its event, in the database that DATABASE_URL names.

import pg from "pg";
import { placeOrder } from "./orders.js";

if (process.argv.length !== 3) {
  console.error("usage: node main.js ORDER_ID");
  process.exit(2);
}

const client = new pg.Client(process.env.DATABASE_URL);
await client.connect();
try {
  await client.query("BEGIN");
  await placeOrder(client, process.argv[2], 42);
  await client.query("COMMIT");
} finally {
  // Closing the connection rolls back a transaction that has not committed.
  await client.end();
}
