#include "rendezvous/etcd/long_mail.h"

#include <algorithm>

#include "base/json_fields.h"

namespace rankrun {

namespace {

// Quoting can double it.
constexpr size_t kPartSize = kLongestWholeMail / 2;
constexpr int kMostParts = kLongestMail / kPartSize + 1;

}  // namespace

std::vector<Json> SplitMail(int64_t letter, std::string_view json_text) {
  std::vector<Json> parts;
  while (!json_text.empty()) {
    size_t length = std::min(json_text.size(), kPartSize);
    while (length < json_text.size() && (json_text[length] & 0xc0) == 0x80)
      ++length;  // mid-character
    parts.emplace_back(Json::Object{{"letter", letter},
                                    {"number", int64_t{std::ssize(parts)}},
                                    {"text", std::string(json_text.substr(0, length))}});
    json_text.remove_prefix(length);
  }
  for (Json& part : parts) part.Set("of", int64_t{std::ssize(parts)});
  return parts;
}

std::optional<Json> MailParts::Add(const Json& part) {
  const auto letter = Decoded<int64_t>(part["letter"]);
  const int number = Decoded<int>(part["number"]);
  if (letter < letter_ || number < 0 || number >= kMostParts) return std::nullopt;
  if (std::exchange(letter_, letter) != letter) texts_.clear();
  texts_[number] = Decoded<std::string>(part["text"]);
  if (std::ssize(texts_) != Decoded<int>(part["of"])) return std::nullopt;
  std::string whole;
  for (const auto& [at, text] : std::exchange(texts_, {})) whole += text;
  return Json::Parse(whole).value_or({});
}

}  // namespace rankrun
