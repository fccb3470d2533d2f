//! Reading text files: UTF-8, or UTF-16 with a byte order mark, with any kind of line end.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};

/// A file's text, with no byte order mark and with `\n` ending each line.
pub fn read(path: &Path) -> Result<String> {
    let text = fs::read(path).map_err(Into::into).and_then(decode);
    text.with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_json(path: &Path) -> Result<serde_json::Value> {
    let json = serde_json::from_str(&read(path)?);
    json.with_context(|| format!("{} is not valid JSON", path.display()))
}

const ADVICE: &str = "save it as uncompressed UTF-8 text";

pub fn decode(bytes: Vec<u8>) -> Result<String> {
    // A byte order mark overrides the encoding.
    let (text, encoding, malformed) = UTF_8.decode(&bytes);
    if malformed {
        ensure!(encoding == UTF_8, "it is not valid UTF-16; {ADVICE}");
        let valid = &bytes[..Encoding::utf8_valid_up_to(&bytes)];
        let line = valid.split(|&byte| byte == b'\n').count();
        bail!("line {line} is not UTF-8; {ADVICE}");
    }
    // UTF-32, UTF-16 with no mark and some binary files get this far.
    ensure!(!text.contains('\0'), "it holds NUL characters; {ADVICE}");
    let text = text.trim_start_matches('\u{feff}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_line_ends_and_utf16_do_not_change_the_text() {
        let marked = "\u{feff}café\r\n𝄞\rend";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        for file in [
            marked.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(decode(file).unwrap(), "café\n𝄞\nend");
        }
    }

    #[test]
    fn other_encodings_are_refused_rather_than_guessed() {
        for (file, cause) in [
            (&b"one\ncaf\xe9"[..], "line 2 is not UTF-8"),
            (b"a\0b\0", "NUL"),
            (b"\xff\xfea\0b", "not valid UTF-16"),
        ] {
            let error = decode(file.to_vec()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
