//! Text between a key and a value, as it is typed for kcat.

/// The bytes that the text stands for. A backslash that starts no known escape stands for itself.
#[derive(Clone)]
pub struct Separator(pub Vec<u8>);

impl From<&str> for Separator {
    fn from(text: &str) -> Self {
        let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
        loop {
            let (byte, length) = match rest {
                [] => return Self(bytes),
                [b'\\', b't', ..] => (b'\t', 2),
                [b'\\', b'n', ..] => (b'\n', 2),
                [b'\\', b'r', ..] => (b'\r', 2),
                [b'\\', b'\\', ..] => (b'\\', 2),
                [b'\\', b'x', high, low, ..] if let Ok([byte]) = hex::decode_to_array([*high, *low]) => (byte, 4),
                [byte, ..] => (*byte, 1),
            };
            bytes.push(byte);
            rest = &rest[length..];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_those_of_kcat() {
        assert_eq!(Separator::from(r"\t\r\n\x1F\xff\\t é").0, b"\t\r\n\x1f\xff\\t \xc3\xa9");
        assert_eq!(Separator::from(r"\|\xZZ\").0, br"\|\xZZ\");
    }
}
