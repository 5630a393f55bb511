//! Why a call of a `salt[...]` function, a runner or a state gave no result.

use std::fmt::Display;

use super::text::{WITHOUT_PYTHON, shorten, suggestion};

/// The case decides what happens next, and the text in it is only for people.
///
/// Plain text converts to [`CallError::Failed`]. Nothing converts back, so that `?` cannot lose the case.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CallError {
    /// Nothing of that name is built in, or the site has its own module in place of ours.
    #[error("{0}")]
    NotBuiltIn(String),
    /// The name is built in, but only Salt's own code can serve this use of it, such as one of its parameters.
    #[error("{0}")]
    NeedsPython(String),
    /// Any other failure. The call is not tried again in Python.
    #[error("{0}")]
    Failed(String),
}

impl CallError {
    /// `kind` is a word such as `runner`. A name among `known` is suggested if it is spelt nearly the same.
    pub fn not_built_in<T: AsRef<str>>(kind: &str, name: &str, known: impl IntoIterator<Item = T>) -> Self {
        CallError::NotBuiltIn(format!("the {kind} '{}' {WITHOUT_PYTHON}{}", shorten(name), suggestion(name, known)))
    }

    /// `feature` is the subject of the sentence, such as `the parameter 'runas'`.
    pub fn needs_python(feature: impl Display) -> Self {
        CallError::needs_python_with_hint(feature, "")
    }

    /// `hint` ends the sentence, and brings its own punctuation.
    pub fn needs_python_with_hint(feature: impl Display, hint: &str) -> Self {
        CallError::NeedsPython(format!("{feature} {WITHOUT_PYTHON}{hint}"))
    }

    /// Whether the call goes to Python where `saltern: python` is set.
    pub fn is_for_python(&self) -> bool {
        matches!(self, CallError::NotBuiltIn(_) | CallError::NeedsPython(_))
    }

    /// The message for whoever called `function`, which it names once.
    pub fn message_for(self, function: &str) -> String {
        match self {
            CallError::NotBuiltIn(message) => message,
            // Python's messages, and those about arguments, often begin with the name already.
            CallError::NeedsPython(cause) | CallError::Failed(cause) if cause.starts_with(function) => cause,
            CallError::NeedsPython(cause) | CallError::Failed(cause) => format!("{function}: {cause}"),
        }
    }
}

impl From<String> for CallError {
    fn from(cause: String) -> Self {
        CallError::Failed(cause)
    }
}

impl From<&str> for CallError {
    fn from(cause: &str) -> Self {
        CallError::Failed(cause.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_quotes_a_refusal_does_not_go_to_python() {
        let refusal = CallError::needs_python("the parameter 'runas'");
        assert!(refusal.is_for_python());
        assert!(!CallError::from(refusal.to_string()).is_for_python());
    }

    #[test]
    fn a_message_names_the_function_once() {
        let unknown = CallError::not_built_in("function", "cmd.rum", ["cmd.run"]).message_for("cmd.rum");
        assert_eq!(unknown, format!("the function 'cmd.rum' {WITHOUT_PYTHON}; did you mean 'cmd.run'?"));
        assert_eq!(CallError::from("it failed").message_for("cmd.run"), "cmd.run: it failed");
        assert_eq!(CallError::from("cmd.run() needs more").message_for("cmd.run"), "cmd.run() needs more");
    }
}
