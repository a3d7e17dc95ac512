package shop;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.Test;

class OrdersTest {
    record Event(String topic, String payload) {}

    static List<Event> events(Connection db, String key) throws SQLException {
        var sql = "SELECT topic, payload FROM outbox WHERE key = ? ORDER BY id";
        try (var select = db.prepareStatement(sql)) {
            select.setString(1, key);
            var events = new ArrayList<Event>();
            for (var rows = select.executeQuery(); rows.next(); ) {
                events.add(new Event(rows.getString("topic"), rows.getString("payload")));
            }
            return events;
        }
    }

    @Test
    void anOrderWritesAnEventAndARollbackLeavesNone() throws SQLException {
        try (var db = DriverManager.getConnection(System.getenv("JDBC_URL"))) {
            db.setAutoCommit(false);

            Orders.place(db, "test-order", 42);
            assertEquals(List.of(new Event("orders", "{\"total\": 42}")), events(db, "test-order"));

            db.rollback();
            assertEquals(List.of(), events(db, "test-order"));
        }
    }
}
