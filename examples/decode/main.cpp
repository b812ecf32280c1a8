// Continues a text with a model such as SmolLM2, greedily and without Python.
#include <charconv>
#include <iostream>

#include "llama.h"
#include "tokenizer.h"

int main(int count, char** words) try {
  constexpr std::size_t kMaxPromptBytes = 8192;
  const std::string_view limit = count == 4 ? words[3] : "32";
  int new_tokens = 0;
  const bool is_number = std::from_chars(limit.begin(), limit.end(), new_tokens).ptr == limit.end();
  if (count < 3 || count > 4 || !is_number || new_tokens < 1 || new_tokens > 8192 ||
      std::strlen(words[2]) > kMaxPromptBytes) {
    std::cerr
        << "usage: decode MODEL_FOLDER PROMPT [NEW_TOKENS], with up to 8192 bytes and tokens\n";
    return 2;
  }
  const std::filesystem::path folder = words[1];
  const Tokenizer tokenizer(read_json(folder / "tokenizer.json"));
  std::vector<int> tokens = tokenizer.encode(words[2]);
  Llama model(folder, std::ssize(tokens) + new_tokens);
  for (; new_tokens > 0; --new_tokens) {
    tokens = {model.next(tokens)};
    if (model.ends_text(tokens[0])) break;
    std::cout << tokenizer.decode(tokens[0]) << std::flush;
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << "decode: " << error.what() << '\n';
  return 1;
}
