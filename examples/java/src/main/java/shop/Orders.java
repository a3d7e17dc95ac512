package shop;

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;

/** Places an order and writes its event, in the database that JDBC_URL names. */
public final class Orders {
    private Orders() {}

    /** Writes the order and its event in the caller's transaction. */
    public static void place(Connection db, String id, int total) throws SQLException {
        try (var order = db.prepareStatement("INSERT INTO orders (id, total) VALUES (?, ?)")) {
            order.setString(1, id);
            order.setInt(2, total);
            order.executeUpdate();
        }
        var sql = "INSERT INTO outbox (topic, key, payload) VALUES ('orders', ?, ?::json)";
        try (var event = db.prepareStatement(sql)) {
            event.setString(1, id);
            event.setString(2, "{\"total\": " + total + "}");
            event.executeUpdate();
        }
    }

    public static void main(String[] args) throws SQLException {
        if (args.length != 1) {
            System.err.println("usage: java shop.Orders ORDER_ID");
            System.exit(2);
        }
        try (var db = DriverManager.getConnection(System.getenv("JDBC_URL"))) {
            db.setAutoCommit(false);
            place(db, args[0], 42);
            db.commit();
        }
    }
}
