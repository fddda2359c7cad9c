{{- define "tgi-hpu.secret" -}}
{{ .Values.secret.name | default .Release.Name | toYaml }}
{{- end }}

{{- define "tgi-hpu.name" -}}
{{ .Release.Name | toYaml }}
{{- end }}

{{/* The launcher's arguments, as a YAML list. */}}
{{- define "tgi-hpu.args" -}}
{{- $args := list (print "--model-id=" .Values.model) }}
{{- $named := dict "revision" .Values.revision "embedding-model" .Values.embeddingModel "reranker-model" .Values.rerankerModel }}
{{- range $flag, $value := $named }}
  {{- if $value }}{{ $args = append $args (printf "--%s=%s" $flag $value) }}{{ end }}
{{- end }}
{{- /* Other parts of the pod depend on these flags, or Helm would misread them, so each has its own value. */}}
{{- $values := dict "model" "model" "model-id" "model" "revision" "revision" "port" "port"
      "embedding-model" "embeddingModel" "reranker-model" "rerankerModel" "api-key" "secret.apiKey"
      "api-keys-file" "secret.apiKeysFile" "graceful-termination-timeout" "gracefulTerminationTimeout" }}
{{- $parallelism := list "num-shard" "sharded" "tensor-parallel-size" "pipeline-parallel-size" "data-parallel-size" }}
{{- $shards := int .Values.cards }}
{{- $json := list "--json-output" }}
{{- range $key, $given := .Values.flags }}
  {{- $flag := replace "_" "-" $key }}
  {{- if hasKey $values $flag }}{{ fail (printf "flags.%s cannot be set: use the value %s." $key (get $values $flag)) }}{{ end }}
  {{- if not (kindIs "invalid" $given) }}
    {{- if has $flag $parallelism }}{{ $shards = 1 }}{{ end }}
    {{- if eq $flag "json-output" }}{{ $json = list }}{{ end }}
    {{- range $value := ternary $given (list $given) (kindIs "slice" $given) }}
      {{- /* toJson keeps a large number from becoming 1e+06. Helm's YAML reads `off` as false. */}}
      {{- $text := ternary $value (toRawJson $value) (kindIs "string" $value) }}
      {{- if and (eq $flag "warmup") (eq $text "false") }}{{ $text = "off" }}{{ end }}
      {{- if and (eq $flag "lora-adapters") (kindIs "map" $value) }}
        {{- range $name, $path := $value }}{{ $args = append $args (printf "--%s=%s=%s" $flag $name $path) }}{{ end }}
      {{- else }}
        {{- $args = append $args (printf "--%s=%s" $flag $text) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- if gt $shards 1 }}{{ $args = append $args (printf "--num-shard=%d" $shards) }}{{ end }}
{{- if .Values.secret.apiKeysFile }}
  {{- $args = append $args (print "--api-keys-file=/etc/tgi-hpu/" .Values.secret.apiKeysFile) }}
{{- else if not (or .Values.secret.apiKey .Values.allowNoKey) }}
  {{- fail "The server would have no key: set secret.apiKey or secret.apiKeysFile, or else allowNoKey=true." }}
{{- end }}
{{- $args = append $args (printf "--port=%d" (int .Values.port)) }}
{{- $args = append $args (printf "--graceful-termination-timeout=%d" (int .Values.gracefulTerminationTimeout)) }}
{{- concat $args $json | toYaml }}
{{- end }}

{{- /* The second port for metrics, or nothing if the flags open none. */}}
{{- define "tgi-hpu.metricsPort" -}}
{{- range $key, $port := .Values.flags }}
  {{- if and (eq (replace "_" "-" $key) "prometheus-port") $port (ne (int $port) (int $.Values.port)) }}{{ int $port }}{{ end }}
{{- end }}
{{- end }}

{{- define "tgi-hpu.resources" -}}
{{- $limits := dict }}
{{- if .Values.cards }}
  {{- $_ := set $limits "habana.ai/gaudi" (int .Values.cards) }}
  {{- with mul .Values.cards .Values.hugePagesMiPerCard }}{{ $_ := set $limits "hugepages-2Mi" (printf "%dMi" .) }}{{ end }}
{{- end }}
{{- mergeOverwrite (dict "limits" $limits) (.Values.resources | default dict) | toYaml }}
{{- end }}
