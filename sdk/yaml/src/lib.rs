//! Reads a YAML config into a JSON tree, for the host and the daemon. Start at [`read`].
//!
//! Fixed limits bound the time and memory that any file can cost. No other crate uses serde_yaml.
//!
//! Its Rust API is internal to Tutti, and may change in any release.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::{self, DeserializeSeed, Deserializer, EnumAccess, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};
use tutti_sdk::{Code, Error, Result};

const FILE_BYTES_MAX: usize = 256 << 10;
const NODES_MAX: usize = 100_000;
const EXPANDED_BYTES_MAX: usize = 4 << 20;
/// The YAML scanner's time per token grows with the depth of brackets, and it scans the whole file
/// before any other limit applies. Counting the brackets bounds that depth without parsing quotes.
const BRACKETS_MAX: usize = 4096;
/// The deepest nesting. It is well below the depth at which a plugin could not decode its settings.
const LEVELS_MAX: usize = 32;
const MERGE_KEY: &str = "<<";
const EXPANSION_REMEDY: &str = "use fewer aliases and values";

/// As [`read`], for a config file. It also returns the directory where the config's relative paths
/// start, or `None` for a pipe. A file that this user may not read gives
/// [`Code::PermissionDenied`], and every other failure gives [`Code::InvalidArgument`].
pub fn read_file(path: &Path) -> Result<(Value, Option<&Path>)> {
    let place = format!("cannot read the config {}", path.display());
    let unreadable = |error| match Error::io(&place, &error) {
        denied if denied.code() == Code::PermissionDenied => denied,
        other => Code::InvalidArgument.error(other.message()),
    };
    let file = File::open(path).map_err(unreadable)?;
    let mut bytes = Vec::new();
    // Read one byte past the limit, so that `decode` can tell that the file is too large.
    (&file).take(FILE_BYTES_MAX as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    let document = read(&bytes).map_err(|error| error.context(&place))?;
    let is_stream = path == "/dev/stdin" || !file.metadata().map_err(unreadable)?.is_file();
    Ok((document, path.parent().filter(|_| !is_stream)))
}

/// The one document in `bytes`, with aliases and merge keys expanded. An empty file gives null.
pub fn read(bytes: &[u8]) -> Result<Value> {
    let text = decode(bytes)?;
    let mut reader = Reader::default();
    let mut found = Value::Null;
    for document in serde_yaml::Deserializer::from_str(&text) {
        let value = reader.deserialize(document).map_err(|error| {
            // The only error with no location is serde_yaml's own limit on following aliases.
            let remedy = reader.remedy.unwrap_or(match error.location() {
                Some(_) => "fix the YAML there, and indent with spaces",
                None => EXPANSION_REMEDY,
            });
            Code::InvalidArgument.error(format!("{error}; {remedy}"))
        })?;
        // A stray `---` makes an empty document. Ignoring that loses no setting.
        if found.is_null() {
            found = value;
        } else if !value.is_null() {
            return refuse("it holds several YAML documents; keep one, and remove the `---` line");
        }
    }
    Ok(found)
}

fn decode(bytes: &[u8]) -> Result<String> {
    if bytes.len() > FILE_BYTES_MAX {
        let kib = FILE_BYTES_MAX >> 10;
        return refuse(format!("it is larger than {kib} KiB; check that it is the right file"));
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        let line = text.split(['\0', '\u{fffd}']).next().unwrap_or("").split('\n').count();
        return refuse(format!("line {line} is not {} text; save it as UTF-8", encoding.name()));
    }
    if text.matches(['[', '{']).count() > BRACKETS_MAX {
        return refuse(format!("it opens over {BRACKETS_MAX} brackets; nest by indentation"));
    }
    Ok(text.into_owned())
}

/// The tree of a JSON document, with the same limits. Unlike `serde_json`, it refuses a repeated key.
pub fn read_json(text: &str) -> Result<Value> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let parsed = Reader::default().deserialize(&mut parser);
    parsed.and_then(|value| parser.end().map(|()| value)).or_else(|error| refuse(error.to_string()))
}

fn refuse<T>(message: impl Into<String>) -> Result<T> {
    Err(Code::InvalidArgument.error(message))
}

/// Builds the tree and counts it as it grows, so that an alias bomb stops at the limit.
#[derive(Default)]
struct Reader {
    nodes: usize,
    text_bytes: usize,
    /// How many lists and mappings enclose the current node.
    levels: usize,
    /// The remedy for the error. It is kept here, as serde_yaml appends the location to a message.
    remedy: Option<&'static str>,
}

impl Reader {
    fn fail<T, E: de::Error>(&mut self, cause: String, remedy: &'static str) -> Result<T, E> {
        self.remedy = Some(remedy);
        Err(E::custom(cause))
    }

    fn count<E: de::Error>(&mut self, nodes: usize, text_bytes: usize) -> Result<(), E> {
        self.nodes += nodes;
        self.text_bytes += text_bytes;
        let limit = if self.nodes > NODES_MAX {
            format!("{NODES_MAX} nodes")
        } else if self.text_bytes > EXPANDED_BYTES_MAX {
            format!("{} MiB of text", EXPANDED_BYTES_MAX >> 20)
        } else {
            return Ok(());
        };
        self.fail(format!("the document expands to over {limit}"), EXPANSION_REMEDY)
    }

    /// Reads the inside of a list or a mapping.
    fn nested<E: de::Error>(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<Value, E>,
    ) -> Result<Value, E> {
        if self.levels == LEVELS_MAX {
            let remedy = "nest less, and use no alias inside its own anchor";
            return self.fail(format!("values nest over {LEVELS_MAX} levels deep"), remedy);
        }
        self.levels += 1;
        read(self).inspect(|_| self.levels -= 1)
    }

    /// Replaces `<<` by the keys of the mappings that it names. On a clash the mapping's own key
    /// wins, and then the earliest source's.
    fn merge<E: de::Error>(&mut self, map: &mut Map<String, Value>) -> Result<(), E> {
        let sources = match map.shift_remove(MERGE_KEY) {
            None => return Ok(()),
            Some(Value::Array(sources)) => sources,
            Some(source) => vec![source],
        };
        for source in sources {
            let Value::Object(source) = source else {
                return self.fail("`<<` merges only mappings".into(), "write `<<: *anchor`");
            };
            for (key, value) in source {
                map.entry(key).or_insert(value);
            }
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Reader {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, node: D) -> Result<Value, D::Error> {
        self.count(1, 0)?;
        node.deserialize_any(self)
    }
}

macro_rules! scalars {
    ($($visit:ident($($value:ident: $type:ty)?) => $node:expr,)*) => {$(
        fn $visit<E: de::Error>(self $(, $value: $type)?) -> Result<Value, E> {
            Ok($node)
        }
    )*};
}

impl<'de> Visitor<'de> for &mut Reader {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    // A number that JSON cannot hold becomes text. The config parser then refuses it, and names the
    // valid range.
    scalars! {
        visit_none() => Value::Null,
        visit_unit() => Value::Null,
        visit_bool(value: bool) => value.into(),
        visit_i64(value: i64) => value.into(),
        visit_u64(value: u64) => value.into(),
        visit_i128(value: i128) => value.to_string().into(),
        visit_u128(value: u128) => value.to_string().into(),
        visit_f64(value: f64) => Number::from_f64(value).map_or(value.to_string().into(), Value::Number),
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.count(0, text.len())?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        self.nested(|reader| {
            std::iter::from_fn(|| items.next_element_seed(&mut *reader).transpose()).collect()
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        self.nested(|reader| {
            let mut map = Map::new();
            while let Some(key) = entries.next_key_seed(Key { reader, earlier: &map })? {
                map.insert(key, entries.next_value_seed(&mut *reader)?);
            }
            reader.merge(&mut map)?;
            Ok(Value::Object(map))
        })
    }

    fn visit_enum<A: EnumAccess<'de>>(self, _: A) -> Result<Value, A::Error> {
        self.fail("a `!tag` has no meaning here".into(), "remove it, or put the value in quotes")
    }
}

/// Reads a mapping's key, and refuses a duplicate at once, so that the error has the key's line.
struct Key<'a> {
    reader: &'a mut Reader,
    earlier: &'a Map<String, Value>,
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, node: D) -> Result<String, D::Error> {
        node.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a plain key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        self.reader.count(1, key.len())?;
        if self.earlier.contains_key(key) {
            return self.reader.fail(format!("the key `{key}` is repeated"), "keep only one");
        }
        Ok(key.into())
    }
}
