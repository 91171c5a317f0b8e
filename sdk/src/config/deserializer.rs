//! A deserializer over one config node: strict about keys, lenient about the types of scalars.
//!
//! The generic methods are compiled for every config type, so the logic is in plain functions.

use serde::de::value::{MapAccessDeserializer, StrDeserializer};
use serde::de::{self, DeserializeSeed, Error as _, Unexpected, Visitor};
use serde_json::Value;

use super::error::ParseError;

type Parsed<T> = Result<T, ParseError>;

pub(super) struct Node<'a>(pub(super) &'a Value);

impl Node<'_> {
    fn mismatch(&self, expected: &str) -> ParseError {
        let number;
        let found = match self.0 {
            Value::Null => Unexpected::Unit,
            Value::Bool(value) => Unexpected::Bool(*value),
            Value::Number(value) => {
                number = format!("the number {value}");
                Unexpected::Other(&number)
            }
            Value::String(value) => Unexpected::Str(value),
            Value::Array(_) => Unexpected::Seq,
            Value::Object(_) => Unexpected::Map,
        };
        ParseError::invalid_type(found, &expected)
    }

    fn integer(&self, min: i128, max: i128) -> Parsed<i128> {
        let integer = match self.0 {
            Value::Number(number) => number.as_i128(),
            Value::String(text) => text.trim().parse().ok(),
            _ => None,
        };
        let in_range = integer.filter(|integer| (min..=max).contains(integer));
        in_range.ok_or_else(|| self.mismatch(&format!("a whole number from {min} to {max}")))
    }

    fn float(&self) -> Parsed<f64> {
        let number = match self.0 {
            Value::String(text) => text.trim().parse().ok(),
            other => other.as_f64(),
        };
        let finite = number.filter(|number| number.is_finite());
        finite.ok_or_else(|| self.mismatch("a number, such as `1.5`"))
    }

    fn boolean(&self) -> Parsed<bool> {
        match (self.0.as_bool(), self.0.as_str().map(|text| text.trim().to_lowercase()).as_deref())
        {
            (Some(value), _) => Ok(value),
            (_, Some("true" | "yes" | "on")) => Ok(true),
            (_, Some("false" | "no" | "off")) => Ok(false),
            _ => Err(self.mismatch("true or false")),
        }
    }

    fn refuse_unknown_keys(&self, known: &'static [&'static str]) -> Parsed<()> {
        let mut keys = self.0.as_object().into_iter().flat_map(|map| map.keys());
        let unknown = keys.find(|key| !known.contains(&key.as_str()));
        unknown.map_or(Ok(()), |key| Err(ParseError::unknown_field(key, known)))
    }
}

/// The variant that `text` names in any case. Unknown text is returned for the visitor to refuse.
fn variant<'a>(text: &'a str, variants: &[&'a str]) -> &'a str {
    let exact = variants.iter().find(|name| **name == text);
    let loose = variants.iter().find(|name| name.eq_ignore_ascii_case(text.trim()));
    exact.or(loose).unwrap_or(&text)
}

macro_rules! integers {
    ($($method:ident $visit:ident $type:ty,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
            visitor.$visit(self.integer(<$type>::MIN.into(), <$type>::MAX.into())? as $type)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Node<'de> {
    type Error = ParseError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(value), _) => visitor.visit_u64(value),
                (_, Some(value)) => visitor.visit_i64(value),
                _ => visitor.visit_f64(number.as_f64().unwrap_or(f64::NAN)),
            },
            Value::String(value) => visitor.visit_borrowed_str(value),
            Value::Array(items) => visitor.visit_seq(Items(items.iter().enumerate())),
            Value::Object(map) => visitor.visit_map(Entries { rest: map.iter(), current: None }),
        }
    }

    integers! {
        deserialize_i8 visit_i8 i8, deserialize_i16 visit_i16 i16,
        deserialize_i32 visit_i32 i32, deserialize_i64 visit_i64 i64,
        deserialize_u8 visit_u8 u8, deserialize_u16 visit_u16 u16,
        deserialize_u32 visit_u32 u32, deserialize_u64 visit_u64 u64,
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        visitor.visit_f64(self.float()?)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        visitor.visit_bool(self.boolean()?)
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        match self.0 {
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Bool(value) => visitor.visit_string(value.to_string()),
            Value::Number(number) if !number.is_f64() => visitor.visit_string(number.to_string()),
            // A fraction's original text is lost, as `1.10` and `1.1` parse to the same number.
            Value::Number(_) => Err(self.mismatch("it in quotes to use it as text")),
            _ => Err(self.mismatch("text")),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Parsed<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        if !self.0.is_array() {
            return Err(self.mismatch("a list, such as `[a, b]`"));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Parsed<V::Value> {
        // The visitor would ignore extra items.
        if self.0.as_array().is_none_or(|items| items.len() != length) {
            return Err(self.mismatch(&format!("a list of exactly {length} items")));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Parsed<V::Value> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Parsed<V::Value> {
        if !self.0.is_object() {
            return Err(self.mismatch("a mapping, such as `{key: value}`"));
        }
        self.deserialize_any(visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Parsed<V::Value> {
        self.refuse_unknown_keys(fields)?;
        self.deserialize_map(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Parsed<V::Value> {
        match self.0 {
            Value::String(text) => {
                visitor.visit_enum(StrDeserializer::new(variant(text, variants)))
            }
            Value::Object(map) if map.len() == 1 => {
                let entries = Entries { rest: map.iter(), current: None };
                visitor.visit_enum(MapAccessDeserializer::new(entries))
            }
            _ => Err(self.mismatch(&format!("one of `{}`", variants.join("`, `")))),
        }
    }

    serde::forward_to_deserialize_any! {
        i128 u128 char bytes byte_buf unit unit_struct identifier ignored_any
    }
}

struct Items<'a>(std::iter::Enumerate<std::slice::Iter<'a, Value>>);

impl<'de> de::SeqAccess<'de> for Items<'de> {
    type Error = ParseError;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<Option<S::Value>> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Node(item))
            .map(Some)
            .map_err(|error| error.under(format_args!("[{index}]")))
    }
}

struct Entries<'a> {
    rest: serde_json::map::Iter<'a>,
    current: Option<(&'a String, &'a Value)>,
}

impl<'de> de::MapAccess<'de> for Entries<'de> {
    type Error = ParseError;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<Option<S::Value>> {
        self.current = self.rest.next();
        self.current.map(|(key, _)| seed.deserialize(StrDeserializer::new(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Parsed<S::Value> {
        let (key, value) =
            self.current.take().ok_or_else(|| ParseError::custom("value before key"))?;
        seed.deserialize(Node(value)).map_err(|error| error.under(format_args!(".{key}")))
    }
}
