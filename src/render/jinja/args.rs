//! The arguments of a call, and Python's rules for matching them to parameters.

use crate::model::text::{shorten, suggestion};
use crate::model::{Arena, Packed, Value};

/// The positional and named arguments of one call.
#[derive(Clone, Default)]
pub struct Args<'a> {
    pub positional: Vec<Value<'a>>,
    pub named: Vec<(&'a str, Value<'a>)>,
}

impl<'a> Args<'a> {
    pub fn of(positional: &[Value<'a>]) -> Self {
        Args { positional: positional.to_vec(), named: Vec::new() }
    }

    /// From a packed list and a packed map.
    pub fn unpacked(arena: &'a Arena, positional: Packed<'a>, named: Packed<'a>) -> Self {
        let named = named.entries().filter_map(|(name, value)| Some((name.str()?, value.to_value(arena))));
        Args { positional: positional.items().map(|item| item.to_value(arena)).collect(), named: named.collect() }
    }

    /// The value of each parameter. The first `required` are always `Some`.
    pub fn bind<const N: usize>(
        &self,
        function: &str,
        names: [&str; N],
        required: usize,
    ) -> Result<[Option<Value<'a>>; N], String> {
        let mut values = [None; N];
        self.fill(function, &names, required, &mut values)?;
        Ok(values)
    }

    /// As [`bind`](Self::bind), with the required parameters apart so that they need no unwrapping.
    pub fn split<const R: usize, const O: usize>(
        &self,
        function: &str,
        required: [&str; R],
        optional: [&str; O],
    ) -> Result<([Value<'a>; R], [Option<Value<'a>>; O]), String> {
        const MOST: usize = 12;
        const { assert!(R + O <= MOST) };
        let mut names = [""; MOST];
        let mut values = [None; MOST];
        names[..R].copy_from_slice(&required);
        names[R..R + O].copy_from_slice(&optional);
        self.fill(function, &names[..R + O], R, &mut values[..R + O])?;
        Ok((std::array::from_fn(|index| values[index].into()), std::array::from_fn(|index| values[R + index])))
    }

    /// For a function whose parameters are all required.
    pub fn exactly<const N: usize>(&self, function: &str, names: [&str; N]) -> Result<[Value<'a>; N], String> {
        Ok(self.bind(function, names, N)?.map(Value::from))
    }

    /// For a function that takes any number of values, none by name.
    pub fn only_positional(&self, function: &str) -> Result<&[Value<'a>], String> {
        match self.named.first() {
            Some((name, _)) => Err(format!("{function}() has no parameter '{}'", shorten(name))),
            None => Ok(&self.positional),
        }
    }

    pub fn take_named(&mut self, name: &str) -> Option<Value<'a>> {
        let position = self.named.iter().position(|(other, _)| *other == name)?;
        Some(self.named.remove(position).1)
    }

    fn fill(
        &self,
        function: &str,
        names: &[&str],
        required: usize,
        values: &mut [Option<Value<'a>>],
    ) -> Result<(), String> {
        let given = self.positional.len();
        if given > names.len() {
            return Err(format!("{function}() takes at most {} argument(s), but {given} were given", names.len()));
        }
        for (slot, value) in values.iter_mut().zip(&self.positional) {
            *slot = Some(*value);
        }
        for &(name, value) in &self.named {
            let Some(position) = names.iter().position(|other| *other == name) else {
                return Err(format!("{function}() has no parameter '{}'{}", shorten(name), suggestion(name, names)));
            };
            if values[position].replace(value).is_some() {
                return Err(format!("{function}() got two values for '{name}'"));
            }
        }
        match values[..required].iter().position(Option::is_none) {
            Some(position) => Err(format!("{function}() needs the argument '{}'", names[position])),
            None => Ok(()),
        }
    }
}
