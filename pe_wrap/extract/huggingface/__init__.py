"""All that is known of Hugging Face's models and tokenizers. They are asked, and their libraries never imported."""
