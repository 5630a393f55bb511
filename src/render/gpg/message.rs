//! One message's packets to its plaintext. Signatures are skipped: Salt takes the plaintext whatever they say.

use std::fmt::Display;
use std::io::Read;

use openssl::sha::sha1;
use sequoia_openpgp::crypto::SessionKey;
use sequoia_openpgp::packet::header::BodyLength;
use sequoia_openpgp::packet::{PKESK, SEIP, Tag};
use sequoia_openpgp::parse::buffered_reader::BufferedReader;
use sequoia_openpgp::parse::{Dearmor, PacketParser, PacketParserBuilder, PacketParserResult, Parse};
use sequoia_openpgp::types::{DataFormat, SymmetricAlgorithm};
use sequoia_openpgp::{KeyID, Packet};
use zeroize::Zeroizing;

use super::ciphers::{self, OpenOcb, Plain};
use super::{Error, KeyRing};
use crate::model::Secret;
use crate::model::text::shorten;

/// Far above a real message's recipients and signatures; it bounds what a compressed packet can unfold to.
const MOST_PACKETS: usize = 1024;

pub fn decrypt(ring: &KeyRing, packets: &[u8], limit: usize) -> Result<Secret, Error> {
    let mut reader = Reader { ring, limit, recipients: Vec::new(), seen: Seen::default(), plaintext: None };
    let outcome = reader.read(packets);
    match (outcome, reader.plaintext) {
        (Err(Error::Malformed(_)) | Ok(()), _) if reader.seen.unverified => Err(Error::Integrity),
        (Err(error), _) => Err(error),
        (Ok(()), None) => Err(malformed("it holds no data")),
        (Ok(()), Some(secret)) if secret.expose().is_empty() => Err(Error::Empty),
        (Ok(()), Some(secret)) => Ok(secret),
    }
}

struct Reader<'r> {
    ring: &'r KeyRing,
    limit: usize,
    recipients: Vec<PKESK>,
    seen: Seen,
    plaintext: Option<Secret>,
}

#[derive(Default)]
struct Seen {
    password: bool,
    encryption: bool,
    compression: bool,
    /// Data was decrypted and its modification detection code has not passed yet.
    unverified: bool,
    /// Declared by compressed packets other than the plaintext.
    unfolded_bytes: usize,
}

impl Reader<'_> {
    fn read(&mut self, packets: &[u8]) -> Result<(), Error> {
        let builder = PacketParserBuilder::from_bytes(packets).map_err(malformed)?;
        let mut next = builder.dearmor(Dearmor::Disabled).automatic_hashing(false).build().map_err(malformed)?;
        for _ in 0..MOST_PACKETS {
            let PacketParserResult::Some(mut parser) = next else { return Ok(()) };
            self.packet(&mut parser)?;
            next = parser.recurse().map_err(malformed)?.1;
        }
        Err(malformed("it has too many packets"))
    }

    fn packet(&mut self, parser: &mut PacketParser<'_>) -> Result<(), Error> {
        if self.seen.compression && !matches!(parser.packet, Packet::Literal(_)) {
            // Skipping a packet decompresses it all the same.
            let BodyLength::Full(bytes) = *parser.header().length() else {
                return Err(malformed("a packet does not state its length"));
            };
            self.seen.unfolded_bytes += bytes as usize;
            if self.seen.unfolded_bytes > self.limit.max(MOST_PACKETS * 1024) {
                return Err(Error::too_large(self.limit));
            }
        }
        let may_be_encrypted = !self.seen.encryption && !self.seen.compression && self.plaintext.is_none();
        match &parser.packet {
            Packet::PKESK(recipient) => self.recipients.push(recipient.clone()),
            Packet::SKESK(_) => self.seen.password = true,
            Packet::SEIP(seip) if may_be_encrypted => {
                let cipher = if let SEIP::V2(seip) = seip { Some(seip.symmetric_algo()) } else { None };
                // Sequoia 2.6 panics on a packet too short for its prefix and its integrity code.
                if !parser.data_eof().is_ok_and(|data| data.len() >= 18 + 22) {
                    return Err(Error::Integrity);
                }
                let unlock = |named: Option<SymmetricAlgorithm>, key: &SessionKey| match named {
                    Some(named) if !named.is_supported() && cipher.is_none() => {
                        let sealed = parser.data_eof().ok()?;
                        ciphers::decrypt_cfb(named, key, sealed).map(|plain| Some((named, plain)))
                    }
                    _ => parser.decrypt(named, key).ok().map(|()| None),
                };
                match self.open(cipher, unlock)? {
                    Some((named, plain)) => self.read(verified(named, &plain).ok_or(Error::Integrity)?)?,
                    None => self.seen.unverified = cipher.is_none(),
                }
            }
            Packet::CompressedData(data) if !self.seen.compression && self.plaintext.is_none() => {
                if !parser.processed() {
                    return Err(Error::Unsupported(data.algo().to_string()));
                }
                self.seen.compression = true;
            }
            Packet::Literal(literal) if self.plaintext.is_none() => {
                #[expect(deprecated, reason = "GnuPG still writes it with --textmode")]
                let is_text = matches!(literal.format(), DataFormat::Text | DataFormat::Unicode);
                self.plaintext = Some(self.literal(parser, is_text)?);
            }
            #[expect(deprecated, reason = "it ends every message that GnuPG 2.2 writes")]
            Packet::MDC(code) if code.valid() => self.seen.unverified = false,
            other => match other.tag() {
                Tag::AED if may_be_encrypted => self.ocb_packet(parser)?,
                Tag::SED if may_be_encrypted => {
                    return Err(Error::Unsupported("encryption without an integrity check".into()));
                }
                Tag::SKESK => self.seen.password = true,
                Tag::PKESK | Tag::OnePassSig | Tag::Signature | Tag::Marker | Tag::Padding => {}
                tag => return Err(malformed(format_args!("unexpected packet ({tag})"))),
            },
        }
        Ok(())
    }

    fn literal(&self, parser: &mut PacketParser<'_>, is_text: bool) -> Result<Secret, Error> {
        let mut bytes = Zeroizing::new(Vec::with_capacity(4096));
        Read::take(parser, (self.limit as u64).saturating_add(1)).read_to_end(&mut bytes).map_err(malformed)?;
        if bytes.len() > self.limit {
            return Err(Error::too_large(self.limit));
        }
        if is_text {
            bytes.retain(|&byte| byte != b'\r');
        }
        Ok(Secret::new(bytes.as_slice()))
    }

    /// The packet that GnuPG 2.3 and later write for keys of their own making. Sequoia does not read it.
    fn ocb_packet(&mut self, parser: &mut PacketParser<'_>) -> Result<(), Error> {
        let mut body = Vec::new();
        parser.read_to_end(&mut body).map_err(malformed)?;
        let (&header, rest) = body.split_first_chunk::<4>().ok_or(Error::Integrity)?;
        let [1, cipher, 2, ..=56] = header else {
            return Err(Error::Unsupported("authenticated encryption in another mode than OCB".into()));
        };
        let cipher = SymmetricAlgorithm::from(cipher);
        let open = ciphers::in_ocb_mode(cipher).ok_or_else(|| Error::Unsupported(format!("{cipher} in OCB mode")))?;
        let key = self.open(None, |_, key| (Some(key.len()) == cipher.key_size().ok()).then(|| key.clone()))?;
        self.read(&decrypt_ocb(open, &key, header, rest).ok_or(Error::Integrity)?)
    }

    /// Offers `unlock` each session key that the ring can recover, until it takes one.
    fn open<T>(
        &mut self,
        cipher: Option<SymmetricAlgorithm>,
        mut unlock: impl FnMut(Option<SymmetricAlgorithm>, &SessionKey) -> Option<T>,
    ) -> Result<T, Error> {
        self.seen.encryption = true;
        let mut wanted = Vec::new();
        let mut failure = None;
        for recipient in &self.recipients {
            let id = recipient.recipient().map(KeyID::from).filter(|id| !id.is_wildcard());
            for pair in self.ring.candidates(id.as_ref()) {
                let session = recipient.decrypt(&mut pair.clone(), cipher);
                if let Some(opened) = session.as_ref().and_then(|(cipher, key)| unlock(*cipher, key)) {
                    return Ok(opened);
                }
                failure = match (session, &id) {
                    (Some((Some(cipher), _)), Some(_)) if !cipher.is_supported() => {
                        Some(Error::Unsupported(cipher.to_string()))
                    }
                    (_, Some(id)) => Some(Error::SessionKey { key_id: id.to_hex() }),
                    (_, None) => failure,
                };
            }
            wanted.extend(id);
        }
        let unusable = |id: &KeyID| Some(Error::UnusableKey { key_id: id.to_hex(), obstacle: self.ring.obstacle(id)? });
        Err(match failure.or_else(|| wanted.iter().find_map(unusable)) {
            Some(error) => error,
            None if !self.recipients.is_empty() => Error::NoKey { wanted: wanted.iter().map(KeyID::to_hex).collect() },
            None if self.seen.password => Error::Symmetric,
            None => malformed("it names no recipient"),
        })
    }
}

/// The packets between a random prefix and the SHA-1 of all that comes before it.
fn verified(cipher: SymmetricAlgorithm, plain: &[u8]) -> Option<&[u8]> {
    const CODE_HEADER: [u8; 2] = [0xd3, 20];
    let (covered, code) = plain.split_last_chunk::<20>()?;
    let packets = covered.get(cipher.block_size().ok()? + 2..)?.strip_suffix(&CODE_HEADER);
    packets.filter(|_| sha1(covered) == *code)
}

/// Each chunk has a tag that covers its index, and a last tag covers the total length.
fn decrypt_ocb(open_chunk: OpenOcb, key: &[u8], header: [u8; 4], body: &[u8]) -> Option<Plain> {
    const TAG_BYTES: usize = 16;
    const PACKET_TYPE: u8 = 0xd4;
    let (first_nonce, body) = body.split_first_chunk::<15>()?;
    let (chunks, last_tag) = body.split_last_chunk::<TAG_BYTES>()?;
    let open = |index: u64, chunk: &[u8], total: &[u8]| {
        let (data, tag) = chunk.split_last_chunk::<TAG_BYTES>()?;
        let mut nonce = *first_nonce;
        for (byte, mask) in nonce[7..].iter_mut().zip(index.to_be_bytes()) {
            *byte ^= mask;
        }
        let covered = [&[PACKET_TYPE][..], &header, &index.to_be_bytes(), total].concat();
        open_chunk(key, &nonce, &covered, data, tag)
    };
    let mut packets = Zeroizing::new(Vec::with_capacity(chunks.len()));
    let mut index = 0;
    for chunk in chunks.chunks(1_usize.checked_shl(u32::from(header[3]) + 6)? + TAG_BYTES) {
        packets.extend_from_slice(&open(index, chunk, &[])?);
        index += 1;
    }
    open(index, last_tag, &(packets.len() as u64).to_be_bytes())?;
    Some(packets)
}

fn malformed(cause: impl Display) -> Error {
    Error::Malformed(shorten(&cause.to_string()))
}

#[cfg(test)]
mod tests {
    use sequoia_openpgp::fmt::hex::decode;

    use super::*;

    /// Each is the session key and the packet's body that GnuPG 2.5.18 made of "hello". GnuPG 2.2 cannot write them.
    const TWOFISH: [&str; 2] = [
        "E41448036DF48D600DF3B6F22707BB2F122450F6C58417BCC484B6DB7151CFE1",
        "010a0210a04b1a360465131764d99dab0519a3dedfe8284a90949b22235ffc39\
         40d17ac70ea24fe21be5949616d8767d444ef1ebed44f432484cc7e2dee3bc50",
    ];
    const CAMELLIA: [&str; 2] = [
        "2FAD98E8B71AEABC22BEB158BA379A18B6DCBDD91E667BBE4E21E959FF41B354",
        "010d0210c0f02635cf2f0c01f2f6589fe51c7ca549785b419e3e585a8515271c\
         83521ff561a92d1038d15b1853b694e8a27ae42dbe5c753d5454cdcc8847694a",
    ];

    #[test]
    fn ocb_opens_with_other_ciphers_than_aes_unless_a_bit_is_changed() {
        for sample in [TWOFISH, CAMELLIA] {
            let [key, mut packet] = sample.map(|hex| decode(hex).unwrap());
            let header = *packet.first_chunk().unwrap();
            let open = ciphers::in_ocb_mode(packet[1].into()).unwrap();
            assert!(decrypt_ocb(open, &key, header, &packet[4..]).unwrap().ends_with(b"hello"));
            packet[25] ^= 1;
            assert!(decrypt_ocb(open, &key, header, &packet[4..]).is_none());
        }
    }
}
