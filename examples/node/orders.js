/**
 * Writes the order and its event in the caller's transaction.
 *
 * @param {import("pg").ClientBase} client
 * @param {string} id
 * @param {number} total
 */
export async function placeOrder(client, id, total) {
  await client.query("INSERT INTO orders (id, total) VALUES ($1, $2)", [id, total]);
  await client.query("INSERT INTO outbox (topic, key, payload) VALUES ('orders', $1, $2)", [
    id,
    JSON.stringify({ total }),
  ]);
}
