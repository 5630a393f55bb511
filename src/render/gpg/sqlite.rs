//! Just enough of SQLite's file format to get the public keys out of keyboxd's `pubring.db`.

const TABLE_BRANCH: u8 = 5;
const TABLE_LEAF: u8 = 13;

/// The last column of each row of a table, or nothing if the file is damaged or lacks the table.
pub fn last_column(file: &[u8], table: &str) -> Option<Vec<Vec<u8>>> {
    let header = file.get(..100).filter(|header| header.starts_with(b"SQLite format 3\0"))?;
    let page_bytes = match number(&header[16..18]) {
        1 => 65536,
        bytes => Some(bytes).filter(|&bytes| bytes >= 512)?,
    };
    let usable = page_bytes - usize::from(header[20]);
    let mut database = Database { file, page_bytes, usable, bytes_left: 4 * file.len() };
    let schema = database.rows(1)?;
    let root = schema.iter().find_map(|row| match columns(row)?[..] {
        [b"table", name, _, root, _] if name == table.as_bytes() => Some(number(root)),
        _ => None,
    })?;
    database.rows(root)?.iter().map(|row| Some(columns(row)?.pop()?.to_vec())).collect()
}

struct Database<'f> {
    file: &'f [u8],
    page_bytes: usize,
    usable: usize,
    /// Ends the walk of a file whose pages form a loop.
    bytes_left: usize,
}

impl<'f> Database<'f> {
    fn rows(&mut self, root: usize) -> Option<Vec<Vec<u8>>> {
        let mut rows = Vec::new();
        let mut pending = vec![root];
        while let Some(index) = pending.pop() {
            let page = self.page(index)?;
            let header = &page[if index == 1 { 100 } else { 0 }..];
            let header_bytes = if header[0] == TABLE_BRANCH { 12 } else { 8 };
            let cells = header[header_bytes..].get(..2 * number(&header[3..5]))?;
            for cell in cells.chunks(2).map(|offset| page.get(number(offset)..)) {
                match header[0] {
                    TABLE_BRANCH => pending.push(number(cell?.get(..4)?)),
                    TABLE_LEAF => rows.push(self.row(cell?)?),
                    _ => return None,
                }
            }
            if header[0] == TABLE_BRANCH {
                pending.push(number(&header[8..12]));
            }
        }
        Some(rows)
    }

    /// A long row starts in its cell and goes on in a chain of pages.
    fn row(&mut self, mut cell: &'f [u8]) -> Option<Vec<u8>> {
        let length = varint(&mut cell)?;
        let _row_id = varint(&mut cell)?;
        let most = self.usable - 35;
        let least = (self.usable - 12) * 32 / 255 - 23;
        let in_cell = match length {
            _ if length <= most => length,
            _ => Some(least + (length - least) % (self.usable - 4)).filter(|&bytes| bytes <= most).unwrap_or(least),
        };
        self.bytes_left = self.bytes_left.checked_sub(in_cell)?;
        let mut row = cell.split_off(..in_cell)?.to_vec();
        while row.len() < length {
            cell = self.page(number(cell.get(..4)?))?;
            row.extend(cell[4..].iter().take(length - row.len()));
        }
        Some(row)
    }

    fn page(&mut self, index: usize) -> Option<&'f [u8]> {
        self.bytes_left = self.bytes_left.checked_sub(self.page_bytes)?;
        self.file.get(index.checked_sub(1)?.checked_mul(self.page_bytes)?..)?.get(..self.usable)
    }
}

fn columns(row: &[u8]) -> Option<Vec<&[u8]>> {
    let (mut types, mut values) = row.split_at_checked(varint(&mut &*row)?)?;
    varint(&mut types)?;
    let mut columns = Vec::new();
    while !types.is_empty() {
        let bytes = match varint(&mut types)? {
            small @ ..=4 => small,
            5 => 6,
            6 | 7 => 8,
            other => other.saturating_sub(12) / 2,
        };
        columns.push(values.split_off(..bytes)?);
    }
    Some(columns)
}

fn varint(input: &mut &[u8]) -> Option<usize> {
    let length = 1 + input.iter().take(8).position(|&byte| byte < 0x80)?;
    Some(input.split_off(..length)?.iter().fold(0, |value, byte| value << 7 | usize::from(byte & 0x7f)))
}

fn number(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |value, &byte| value << 8 | usize::from(byte))
}
