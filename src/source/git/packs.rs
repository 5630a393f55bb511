//! Reads a packed file as a stream, which libgit2 cannot do. The formats are those of `gitformat-pack(5)`.

use std::cmp::Ordering;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::bufread::ZlibDecoder;
use git2::Oid;

const INDEX_VERSION_2: [u8; 8] = *b"\xfftOc\0\0\0\x02";
const FAN_OUT: u64 = 8;
const IDS: u64 = FAN_OUT + 256 * 4;
const ID_BYTES: u64 = 20;
const WHOLE_BLOB: u8 = 3;
const HIGH_BIT: u32 = 1 << 31;

/// `None` unless some pack holds the file whole, and not as a change to another.
pub fn open_blob(repository: &Path, id: Oid) -> Option<impl Read + use<>> {
    let paths = fs::read_dir(repository.join("objects/pack")).ok()?.flatten().map(|entry| entry.path());
    // libgit2 is asked next, and reports whatever is wrong with a pack.
    paths.filter(|path| path.extension().is_some_and(|end| end == "idx")).find_map(|index| open_in(&index, id).ok()?)
}

fn open_in(index: &Path, id: Oid) -> io::Result<Option<ZlibDecoder<BufReader<File>>>> {
    let Some(offset) = offset_of(&File::open(index)?, id)? else { return Ok(None) };
    let mut pack = BufReader::new(File::open(index.with_extension("pack"))?);
    pack.seek(SeekFrom::Start(offset))?;
    // The type is in the first byte, and the size goes on while the high bit is set.
    let kind = pack.fill_buf()?.first().map(|byte| byte >> 4 & 7);
    let mut byte = [0x80];
    while byte[0] & 0x80 != 0 {
        pack.read_exact(&mut byte)?;
    }
    Ok((kind == Some(WHOLE_BLOB)).then(|| ZlibDecoder::new(pack)))
}

fn offset_of(index: &File, id: Oid) -> io::Result<Option<u64>> {
    if bytes_at(index, 0)? != INDEX_VERSION_2 {
        return Ok(None);
    }
    let count = u64::from(u32::from_be_bytes(bytes_at(index, IDS - 4)?));
    let mut low = 0;
    let mut high = count;
    while low < high {
        let middle = low.midpoint(high);
        match bytes_at::<{ ID_BYTES as usize }>(index, IDS + middle * ID_BYTES)?.as_slice().cmp(id.as_bytes()) {
            Ordering::Less => low = middle + 1,
            Ordering::Greater => high = middle,
            Ordering::Equal => {
                // After the ids come their checksums, their offsets, and the offsets that need eight bytes.
                let offsets = IDS + count * (ID_BYTES + 4);
                return Ok(Some(match u32::from_be_bytes(bytes_at(index, offsets + middle * 4)?) {
                    short if short < HIGH_BIT => short.into(),
                    long => u64::from_be_bytes(bytes_at(index, offsets + count * 4 + u64::from(long - HIGH_BIT) * 8)?),
                }));
            }
        }
    }
    Ok(None)
}

fn bytes_at<const N: usize>(file: &File, offset: u64) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}
