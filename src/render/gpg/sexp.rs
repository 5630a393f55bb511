//! S-expressions as gpg-agent writes them, in canonical or in readable form.

use zeroize::Zeroizing;

const MOST_DEPTH: usize = 16;

/// A string of bytes, or a list of further expressions.
#[derive(Clone)]
pub enum Sexp {
    Atom(Zeroizing<Vec<u8>>),
    List(Vec<Sexp>),
}

impl Sexp {
    /// Reads one expression and ignores what follows, which in a decrypted key is padding.
    pub fn parse(mut input: &[u8]) -> Option<Sexp> {
        expression(&mut input, 0)
    }

    pub fn items(&self) -> &[Sexp] {
        match self {
            Sexp::List(items) => items,
            Sexp::Atom(_) => &[],
        }
    }

    pub fn atom(&self, index: usize) -> Option<&[u8]> {
        match self.items().get(index)? {
            Sexp::Atom(bytes) => Some(bytes),
            Sexp::List(_) => None,
        }
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.atom(0) == Some(name.as_bytes())
    }

    /// The item `(name ...)`.
    pub fn child(&self, name: &str) -> Option<&Sexp> {
        self.items().iter().find(|item| item.is_named(name))
    }

    /// The `value` of the item `(name value)`.
    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.child(name)?.atom(1)
    }

    pub fn canonical(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(match self {
            Sexp::Atom(bytes) => [format!("{}:", bytes.len()).as_bytes(), bytes].concat(),
            Sexp::List(items) => {
                let items: Vec<_> = items.iter().map(Sexp::canonical).collect();
                let parts: Vec<&[u8]> = items.iter().map(|item| item.as_slice()).collect();
                [&[&b"("[..]], &parts[..], &[b")"]].concat().concat()
            }
        })
    }
}

fn expression(input: &mut &[u8], depth: usize) -> Option<Sexp> {
    *input = input.trim_ascii_start();
    let atom = match input.split_first()? {
        (b'(', rest) if depth < MOST_DEPTH => {
            *input = rest;
            let mut items = Vec::new();
            loop {
                if let Some(rest) = input.trim_ascii_start().strip_prefix(b")") {
                    *input = rest;
                    return Some(Sexp::List(items));
                }
                items.push(expression(input, depth + 1)?);
            }
        }
        (b'#', rest) => {
            let end = memchr::memchr(b'#', rest)?;
            *input = &rest[end + 1..];
            hexadecimal(&rest[..end])?
        }
        (b'"', rest) => {
            *input = rest;
            quoted(input)?
        }
        (b'0'..=b'9', _) => {
            let colon = memchr::memchr(b':', input)?;
            let length = str::from_utf8(&input[..colon]).ok()?.parse().ok()?;
            let (bytes, rest) = input[colon + 1..].split_at_checked(length)?;
            *input = rest;
            bytes.to_vec()
        }
        _ => {
            let length = input.iter().take_while(|c| c.is_ascii_alphanumeric() || b"-./_:*+=".contains(c)).count();
            input.split_off(..length).filter(|token| !token.is_empty())?.to_vec()
        }
    };
    Some(Sexp::Atom(Zeroizing::new(atom)))
}

fn hexadecimal(text: &[u8]) -> Option<Vec<u8>> {
    let mut digits = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    let mut bytes = Vec::with_capacity(text.len() / 2);
    while let Some(&high) = digits.next() {
        bytes.push(number(&[high, *digits.next()?], 16)?);
    }
    Some(bytes)
}

fn quoted(input: &mut &[u8]) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    loop {
        let byte = match *input.split_off_first()? {
            b'"' => return Some(bytes),
            b'\\' if input.first()?.is_ascii_digit() => number(input.split_off(..3)?, 8)?,
            b'\\' => match *input.split_off_first()? {
                b'x' => number(input.split_off(..2)?, 16)?,
                b'b' => 8,
                b't' => b'\t',
                b'n' => b'\n',
                b'v' => 11,
                b'f' => 12,
                b'r' => b'\r',
                b'\n' => continue,
                other => other,
            },
            other => other,
        };
        bytes.push(byte);
    }
}

fn number(digits: &[u8], base: u32) -> Option<u8> {
    u8::from_str_radix(str::from_utf8(digits).ok()?, base).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_mean_the_same() {
        let readable = Sexp::parse(b"(key (n #41 4\n2#)\n (s \"a\\x21\\n\\\"\\101\") 2:(())").unwrap();
        assert_eq!(readable.canonical().as_slice(), b"(3:key(1:n2:AB)(1:s5:a!\n\"A)2:(()");
    }

    #[test]
    fn refuses_what_is_cut_short_or_too_deep() {
        for bad in ["", "(a", "(9:a)", "(99999999999999999999:a)", "(#4#)", "(\"a)", "(?)", &"(".repeat(100_000)] {
            assert!(Sexp::parse(bad.as_bytes()).is_none(), "{bad:.30}");
        }
    }
}
