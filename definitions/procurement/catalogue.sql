CREATE TABLE IF NOT EXISTS products (sku TEXT PRIMARY KEY, name TEXT, category TEXT, certificate TEXT);
CREATE TABLE IF NOT EXISTS suppliers (id TEXT PRIMARY KEY, name TEXT, certificates TEXT, blocked_because TEXT);
CREATE TABLE IF NOT EXISTS offers (
    supplier_id TEXT, sku TEXT, unit_price INTEGER, stock INTEGER, lead_days INTEGER,
    PRIMARY KEY (supplier_id, sku)
);
CREATE TABLE IF NOT EXISTS orders (
    number INTEGER PRIMARY KEY, flow_id TEXT UNIQUE, supplier_id TEXT, sku TEXT, quantity INTEGER, total INTEGER
);

INSERT OR IGNORE INTO products VALUES
    ('LAP-16', 'Laptop, 14 inch, 16 GB', 'computers', 'ISO9001'),
    ('LAP-32', 'Laptop, 16 inch, 32 GB', 'computers', 'ISO9001'),
    ('SRV-2U', 'Rack server, 2U, 256 GB', 'computers', 'ISO27001'),
    ('CHR-01', 'Office chair', 'furniture', NULL);

INSERT OR IGNORE INTO suppliers VALUES
    ('S1', 'Example Computers', '["ISO9001", "ISO27001"]', NULL),
    ('S2', 'Example Office Supply', '["ISO9001"]', NULL),
    ('S3', 'Example Discount', '["ISO9001", "ISO27001"]', 'it failed its last audit');

INSERT OR IGNORE INTO offers VALUES
    ('S1', 'LAP-16', 6200, 500, 5), ('S2', 'LAP-16', 5900, 80, 10),
    ('S1', 'LAP-32', 11800, 300, 5), ('S2', 'LAP-32', 11200, 120, 14), ('S3', 'LAP-32', 9900, 900, 3),
    ('S1', 'SRV-2U', 68000, 20, 21), ('S2', 'SRV-2U', 61000, 10, 30),
    ('S2', 'CHR-01', 900, 1000, 7);
