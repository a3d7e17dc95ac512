//! The integers of variable length that Avro, Protobuf and Confluent's wire format share.

pub(super) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

pub(super) fn zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63).cast_unsigned()
}

pub(super) fn put_zigzag(out: &mut Vec<u8>, value: i64) {
    put_varint(out, zigzag(value));
}

/// Puts a varint before the bytes from `start` on, for a length or a count that is known only afterwards.
pub(super) fn insert_varint(out: &mut Vec<u8>, start: usize, value: u64) {
    let end = out.len();
    put_varint(out, value);
    let length = out.len() - end;
    out[start..].rotate_right(length);
}

/// Takes a zigzag varint off the front. It gives `None` for a negative one, and for one of more than four bytes.
pub(super) fn take_count(bytes: &mut &[u8]) -> Option<usize> {
    let length = 1 + bytes.iter().take(4).position(|&byte| byte < 0x80)?;
    let digits = bytes.split_off(..length)?.iter().rev();
    let value = digits.fold(0, |value, &byte| value << 7 | usize::from(byte & 0x7f));
    (value % 2 == 0).then_some(value / 2)
}
