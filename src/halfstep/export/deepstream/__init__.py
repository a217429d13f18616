"""An engine in the forms that DeepStream takes."""
