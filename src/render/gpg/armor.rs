//! ASCII armor, read as GnuPG reads it. Salt uses whatever `gpg` prints, so what `gpg` only complains of passes here.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use memchr::memmem;
use zeroize::Zeroizing;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The bytes of the first block that starts with the line `begin`.
pub fn decode(text: &[u8], begin: &[u8]) -> Result<Zeroizing<Vec<u8>>, &'static str> {
    let mut lines = text.split_inclusive(|&byte| byte == b'\n');
    let mut start = 0;
    loop {
        let line = lines.next().ok_or("its BEGIN line does not stand alone; in YAML, write it as a `|` block")?;
        start += line.len();
        if line.trim_ascii_end() == begin {
            break;
        }
    }
    start += lines.take_while(|line| is_header(line)).map(<[u8]>::len).sum::<usize>();

    let body = &text[start..];
    let body = &body[..memmem::find(body, b"-----END PGP ").ok_or("it has no END line")?];
    let (data, tail) = body.split_at(memchr::memchr(b'=', body).unwrap_or(body.len()));
    let mut digits = Zeroizing::new(Vec::with_capacity(data.len()));
    digits.extend(data.iter().filter(|byte| is_digit(byte)));
    let bytes = Zeroizing::new(BASE64.decode(&*digits).map_err(|_| "characters are missing or were added")?);

    let checksum: Vec<u8> =
        tail.iter().copied().skip_while(|byte| !is_digit(byte)).take_while(is_digit).take(4).collect();
    if !checksum.is_empty() && BASE64.decode(checksum).ok().as_deref() != Some(&crc24(&bytes).to_be_bytes()[1..]) {
        return Err("its checksum does not match");
    }
    Ok(bytes)
}

fn is_header(line: &[u8]) -> bool {
    memchr::memchr(b':', line).is_some_and(|colon| matches!(line.get(colon + 1), Some(b' ' | b'\r' | b'\n')))
}

fn is_digit(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'/')
}

fn crc24(bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| if crc & 0x80_0000 == 0 { crc << 1 } else { (crc << 1) ^ 0x186_4cfb };
    bytes.iter().fold(0xb7_04ce, |crc, &byte| (0..8).fold(crc ^ (u32::from(byte) << 16), shift))
}
