//! The user and password in `sasl.jaas.config`. No message here repeats any of its values.

use std::iter::Peekable;
use std::str::Chars;

use super::keys::Property;
use crate::Result;

const SHAPE: &str = r#"expected MODULE required username="..." password="...";"#;
const MODULES: [&str; 2] = ["PlainLoginModule", "ScramLoginModule"];
const CONTROL_FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

enum Token {
    Text(String),
    Equals,
    Semicolon,
}

/// The value of the login module's option `name`.
pub(super) fn option(entry: &Property, name: &str) -> Result<String> {
    let options = parse(&entry.value).map_err(|reason| entry.refuse(reason))?;
    let find = |name: &str| options.iter().rfind(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value);
    if find("tokenauth").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Err(entry.refuse("delegation tokens (tokenauth) are not supported"));
    }
    let value = find(name).filter(|value| !value.is_empty());
    value.cloned().ok_or_else(|| entry.refuse(format_args!("it has no {name}; {SHAPE}")))
}

fn parse(text: &str) -> Result<Vec<(String, String)>, &'static str> {
    let tokens = tokens(text)?;
    let [Token::Text(module), Token::Text(flag), rest @ ..] = tokens.as_slice() else { return Err(SHAPE) };
    if !CONTROL_FLAGS.iter().any(|known| known.eq_ignore_ascii_case(flag)) {
        return Err(SHAPE);
    }
    if !MODULES.iter().any(|known| module.ends_with(known)) {
        return Err("its login module is not supported; ktape has PlainLoginModule and ScramLoginModule");
    }
    let (mut options, mut rest) = (Vec::new(), rest);
    while let [Token::Text(key), Token::Equals, Token::Text(value), after @ ..] = rest {
        options.push((key.clone(), value.clone()));
        rest = after;
    }
    if matches!(rest, [] | [Token::Semicolon]) { Ok(options) } else { Err(SHAPE) }
}

/// Splits as Kafka's `StreamTokenizer` does, but lets a bare word hold any punctuation that is not ambiguous.
fn tokens(text: &str) -> Result<Vec<Token>, &'static str> {
    let mut chars = text.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(first) = chars.next() {
        match first {
            '=' => tokens.push(Token::Equals),
            ';' => tokens.push(Token::Semicolon),
            '"' | '\'' => tokens.push(Token::Text(quoted(&mut chars, first).ok_or("a quotation is not closed")?)),
            '/' if chars.next_if_eq(&'/').is_some() => while chars.next_if(|&c| c != '\n').is_some() {},
            '/' if chars.next_if_eq(&'*').is_some() => {
                while chars.next().is_some_and(|c| c != '*' || chars.next_if_eq(&'/').is_none()) {}
            }
            _ if first.is_ascii_whitespace() => {}
            _ => {
                let mut word = String::from(first);
                while let Some(c) = chars.next_if(|&c| !c.is_ascii_whitespace() && !"=;\"'".contains(c)) {
                    word.push(c);
                }
                tokens.push(Token::Text(word));
            }
        }
    }
    Ok(tokens)
}

fn quoted(chars: &mut Peekable<Chars>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        match chars.next()? {
            '\\' => text.push(escaped(chars)?),
            c if c == quote => return Some(text),
            c => text.push(c),
        }
    }
}

fn escaped(chars: &mut Peekable<Chars>) -> Option<char> {
    Some(match chars.next()? {
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        first @ '0'..='7' => {
            let more_digits = if first <= '3' { 2 } else { 1 };
            let digits = (0..more_digits).map_while(|_| chars.next_if(|c| c.is_digit(8))?.to_digit(8));
            char::from_u32(digits.fold(first.to_digit(8)?, |code, digit| code * 8 + digit))?
        }
        other => other,
    })
}
