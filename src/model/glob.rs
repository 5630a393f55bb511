//! Python's `fnmatch`: `*` crosses slashes, and a backslash is an ordinary character.

use super::budget;

pub fn has_magic(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

pub fn matches(mut pattern: &str, mut text: &str) -> bool {
    // Only the latest star ever needs another try, so the time is at worst quadratic.
    let mut after_star: Option<(&str, &str)> = None;
    loop {
        if let Some(rest) = pattern.strip_prefix('*') {
            if rest.is_empty() {
                return true;
            }
            (pattern, after_star) = (rest, Some((rest, text)));
            continue;
        }
        let Some(c) = text.chars().next() else { return pattern.is_empty() };
        if let Some(rest) = match_one(pattern, c) {
            (pattern, text) = (rest, &text[c.len_utf8()..]);
            continue;
        }
        let Some((rest, tried)) = after_star else { return false };
        budget::scan(tried.len() - text.len());
        (pattern, text) = (rest, &tried[tried.ceil_char_boundary(1)..]);
        after_star = Some((pattern, text));
    }
}

/// What is left of `pattern` if its first element matches `c`.
fn match_one(pattern: &str, c: char) -> Option<&str> {
    let first = pattern.chars().next()?;
    let rest = &pattern[first.len_utf8()..];
    if first == '[' {
        let members = rest.strip_prefix('!').unwrap_or(rest);
        // A `]` in first place is a member.
        if let Some((end, _)) = members.char_indices().skip(1).find(|&(_, c)| c == ']') {
            return (in_class(&members[..end], c) != rest.starts_with('!')).then(|| &members[end + 1..]);
        }
    }
    (first == '?' || first == c).then_some(rest)
}

fn in_class(members: &str, c: char) -> bool {
    let mut rest = members.chars();
    while let Some(low) = rest.next() {
        let mut ahead = rest.clone();
        let mut high = low;
        if let (Some('-'), Some(end)) = (ahead.next(), ahead.next()) {
            (high, rest) = (end, ahead);
        }
        if (low..=high).contains(&c) {
            return true;
        }
    }
    false
}

/// Salt's `expr_match`, which tries a pattern both ways. One that is no regular expression is only a glob.
pub fn matches_glob_or_regex(pattern: &str, text: &str) -> bool {
    // Lists of thousands of host names are common, and compiling each would take long.
    let is_plain = pattern.chars().all(|letter| letter.is_alphanumeric() || "-_.".contains(letter));
    if is_plain {
        let fits = |(wanted, letter)| wanted == letter || wanted == '.' && letter != '\n';
        return pattern.chars().count() == text.chars().count() && pattern.chars().zip(text.chars()).all(fits);
    }
    matches(pattern, text) || super::regex::Regex::matches_start(&format!(r"{pattern}\Z"), text) == Ok(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn agrees_with_fnmatch() {
        let cases = [
            ("web*", "web/01", true),
            ("*.net", "a.net.net", true),
            ("w?b[0-9]", "wéb7", true),
            ("[!a-c]x", "bx", false),
            ("[]a]", "]", true),
            ("[a-]", "-", true),
            ("a[", "a[", true),
            ("*a*b", "aaac", false),
            ("", "", true),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(super::matches(pattern, text), expected, "{pattern} on {text}");
        }
    }
}
